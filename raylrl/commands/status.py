"""`raylrl status RUN`: whether it is alive, how far it has come, and what is wrong with it."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from statistics import fmean

from raylrl.console import print_results, printable
from raylrl.errors import UsageError
from raylrl.filesystem import absolute
from raylrl.report.page.curves import RECENT_STEPS, concerns, read_series
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.folder import METRICS, stored_settings
from raylrl.store.lock import RunLock
from raylrl.store.saved_run import SavedRun


def main(words: Sequence[str]) -> None:
    if len(words) != 1:
        raise UsageError("Name a run: raylrl status RUN_DIR.")
    print_results(map(printable, _status(absolute(words[0]))))


def _status(place: str) -> Iterator[str]:
    if holder := RunLock(place).holder():
        yield f"Running on {holder.host}, as process {holder.pid}: {' '.join(holder.doing) or 'Starting'}"
        if not stored_settings(place):  # It writes those once its models have loaded.
            return
    run = SavedRun.open(place)
    curves = read_series(run.store.read(METRICS) if run.store.has(METRICS) else b"")["rl"]
    steps, times = curves.get("time/step_s", ([0], []))
    step, total = steps[-1], run.description.get("steps") or run.settings.get("steps")
    if not holder:
        is_finished = run.store.sizes("final") and step >= (total or 0)
        yield "Finished." if is_finished else f"Not running. To resume: raylrl run output={place}"
    yield f"Step {step}{f' of {total}' if total else ''}."
    if times:
        pace = fmean(times[-RECENT_STEPS:])
        left = f", with {timedelta(seconds=round(pace * (total - step)))} left" if total and total > step else ""
        yield f"A step takes {pace:.3g} s{left}."
    for name in (it for it in curves if it.endswith(("/reward", "eval/loss")) or "pass@" in it):
        at, values = curves[name]
        yield f"{name}: {values[-1]:.4g} at step {at[-1]}, from {values[0]:.4g}."
    if last := CheckpointStore(place).latest():
        yield f"The last checkpoint is {last.state.name}."
        yield from (f"Warning: for {count} steps, {sign}." for sign, count in last.state.streaks.items())
    yield from (f"Warning: {it}" for it in concerns(curves))
