"""`raylrl status RUN`: says whether a run is alive, how far it has come, and what is wrong with it.

The command only reads the run's folder, so it works on a run that is going, has stopped or has finished. A *curve* is
one metric's history, as a list of steps and a list of values.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from statistics import fmean

from raylrl.console import escape_control_characters, print_results
from raylrl.errors import UsageError
from raylrl.filesystem import absolute_place
from raylrl.report.page.curves import RECENT_STEPS, Curve, describe_concerns, read_curves_by_stage
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.folder import METRICS_FILE, stored_settings
from raylrl.store.lock import RunLock
from raylrl.store.saved_run import SavedRun

STEP_TIME = "time/step_s"


def main(words: Sequence[str]) -> None:
    """Prints the status of the run that `words` names."""
    if len(words) != 1:
        raise UsageError("Name a run: raylrl status RUN_DIR.")
    run_folder = absolute_place(words[0])
    print_results(escape_control_characters(line) for line in _status_lines(run_folder))


def _status_lines(run_folder: str) -> Iterator[str]:
    # The driver, a run's main process, holds the folder's lock while it lives. Without a live one, this is None.
    driver = RunLock(run_folder).holder()
    if driver:
        activity = " ".join(driver.doing) or "Starting"  # `doing` has the run's phase, and any long waits.
        yield f"Running on {driver.host}, as process {driver.pid}: {activity}"
        if not stored_settings(run_folder):  # A run writes its settings only once its models have loaded.
            return

    run = SavedRun.open(run_folder)
    metrics_content = run.store.read(METRICS_FILE) if run.store.has(METRICS_FILE) else b""
    # For each metric of the RL stage, this has its steps and its values.
    curves = read_curves_by_stage(metrics_content)["rl"]
    curve_before_first_step: Curve = ([0], [])  # The run is at step 0, and no step has been timed.
    timed_steps, step_times_s = curves.get(STEP_TIME, curve_before_first_step)
    last_step = timed_steps[-1]
    # run.json has the number of steps that the run worked out, even if the settings give only `epochs`.
    total_steps = run.run_json.get("steps") or run.settings.get("steps") or 0  # 0 if it is not known.

    if not driver:
        has_final_model = bool(run.store.file_sizes("final"))  # A run saves its trained models in final/.
        if has_final_model and last_step >= total_steps:
            yield "Finished."
        else:
            yield f"Not running. To resume: raylrl run output={run_folder}"
    yield from _progress_lines(last_step, total_steps, step_times_s)
    yield from _headline_metric_lines(curves)
    yield from _checkpoint_lines(run_folder)
    for concern in describe_concerns(curves):
        yield f"Warning: {concern}"


def _progress_lines(last_step: int, total_steps: int, step_times_s: Sequence[float]) -> Iterator[str]:
    """Yields the step that the run has reached, its recent pace, and the time that is left at that pace."""
    if total_steps:
        yield f"Step {last_step} of {total_steps}."
    else:
        yield f"Step {last_step}."
    if not step_times_s:
        return
    mean_step_s = fmean(step_times_s[-RECENT_STEPS:])
    if total_steps > last_step:
        time_left = timedelta(seconds=round(mean_step_s * (total_steps - last_step)))
        yield f"A step takes {mean_step_s:.3g} s, with {time_left} left."
    else:
        yield f"A step takes {mean_step_s:.3g} s."


def _headline_metric_lines(curves: dict[str, Curve]) -> Iterator[str]:
    """Yields the last and the first value of each reward, each evaluation's loss and each pass@K."""
    for name, (steps, values) in curves.items():
        if name.endswith(("/reward", "eval/loss")) or "pass@" in name:
            yield f"{name}: {values[-1]:.4g} at step {steps[-1]}, from {values[0]:.4g}."


def _checkpoint_lines(run_folder: str) -> Iterator[str]:
    """Yields the last checkpoint's name, and for how long each sign of trouble, such as flat rewards, had lasted."""
    checkpoint = CheckpointStore(run_folder).latest()
    if not checkpoint:
        return
    yield f"The last checkpoint is {checkpoint.state.name}."
    # A streak is a sign of trouble, worded as a clause, with the number of steps in a row that showed it.
    for warning_sign, step_count in checkpoint.state.streaks.items():
        yield f"Warning: for {step_count} steps, {warning_sign}."
