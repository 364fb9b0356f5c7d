"""`raylrl trust RUN_DIR ...`: lets later commands run the code that these runs name, and call their servers.

A command that resumes a run, or starts from its checkpoint, takes settings from the run's folder. If someone else made
that run, the command refuses each *hazard*, a setting that runs code or calls a server, until the user has trusted the
run.
"""

from collections.abc import Sequence

from raylrl.console import escape_control_characters, print_results
from raylrl.errors import UsageError
from raylrl.store.saved_run import SavedRun
from raylrl.store.trust import find_likely_hazards


def main(words: Sequence[str]) -> None:
    """Records the user's trust in each run, and prints the run's settings that run code or call a server."""
    if not words:
        raise UsageError("Name a run: raylrl trust RUN_DIR. Several may follow.")
    runs = [SavedRun.open(word) for word in words]  # All are opened first, so that a mistyped name changes nothing.
    for run in runs:
        stored_command = run.stored_command()
        stored_command.trust()
        print_results([escape_control_characters(f"Trusted: {run.path}")])
        user_settings = stored_command.user_settings()
        # The run's task is not loaded, so some hazards can only be guessed from how their values look.
        print_results(f"  {hazard}" for hazard in find_likely_hazards(user_settings))
