"""`raylrl trust RUN_DIR ...`: lets later commands run the code that these runs name, and call their servers.

Without this, a command refuses to take such settings from a run that someone else made.
"""

from collections.abc import Sequence

from raylrl.console import print_results, printable
from raylrl.errors import UsageError
from raylrl.store.saved_run import SavedRun
from raylrl.store.trust import likely_hazards


def main(words: Sequence[str]) -> None:
    """Records the user's trust in each run, and prints the run's settings that run code or call a server."""
    if not words:
        raise UsageError("Name a run: raylrl trust RUN_DIR. Several may follow.")
    runs = [SavedRun.open(word) for word in words]  # All are opened first, so that a mistyped name changes nothing.
    for run in runs:
        stored_command = run.command()
        stored_command.trust()
        print_results([printable(f"Trusted: {run.path}")])
        print_results(f"  {hazard}" for hazard in likely_hazards(stored_command.asked()))
