"""`raylrl trust RUN_DIR ...`: lets later commands run the code that these runs name, and call their servers."""

from collections.abc import Sequence

from raylrl.console import print_results, printable
from raylrl.errors import UsageError
from raylrl.store.saved_run import SavedRun
from raylrl.store.trust import likely_hazards


def main(words: Sequence[str]) -> None:
    """Prints what each run is now trusted with."""
    if not words:
        raise UsageError("Name a run: raylrl trust RUN_DIR. Several may follow.")
    for run in [SavedRun.open(word) for word in words]:
        command = run.command()
        command.trust()
        print_results([printable(f"Trusted: {run.path}")])
        print_results(f"  {hazard}" for hazard in likely_hazards(command.asked()))
