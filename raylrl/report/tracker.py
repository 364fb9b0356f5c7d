"""Sends a run to Weights & Biases, from a process that follows the run's folder. Training never waits for it.

The sender is a process because wandb's calls cannot be cancelled: on a silent server they would hold a thread, and the
run's exit, for ever. A process can also send the last metrics after the run's own process has been killed.
`sending_to_wandb` starts that process from the run, and `main` is what the process runs.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from raylrl.config.supervision import WandbSettings
from raylrl.console import say
from raylrl.errors import first_line
from raylrl.filesystem import write_atomically
from raylrl.models.files import cache_folder
from raylrl.report.page.curves import STAGE_BY_STEP_KEY, step_key_of
from raylrl.store.folder import METRICS_FILE, SETTINGS_FILE, WANDB_STATE_FILE, samples_file

GRACE_S = 10  # How much longer than `wandb.finish_s` the run waits, before it kills the sender.
LOOK_EVERY_S = 3
RETRY_S = 60
STATE_FORMAT = 1  # The version of the layout of the sender's state file.
RL_STEP_KEY = "step"
TABLE_ROWS = 256
TABLE_COLUMNS = (
    "step",
    "row_id",
    "model",
    "group",
    "prompt",
    "text",
    "reward",
    "advantage",
    "parts",
    "verdict",
    "dropped",
)

# As the run ends, it writes one of these bytes to the sender's standard input.
RUN_SUCCEEDED = b"0"
RUN_FAILED = b"1"
STDIN_FD = 0


@contextmanager
def sending_to_wandb(settings: WandbSettings, folder: Path, name: str) -> Iterator[None]:
    """Sends the run in `folder` to W&B while the `with` block lasts, if the settings ask for that."""
    if not settings.is_on:
        yield
        return
    command = [sys.executable, "-m", "raylrl.report.tracker", str(folder), name, json.dumps(settings.model_dump())]
    # The sender gets a session of its own, as Ctrl-C must not end it before the run has saved.
    sender = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    outcome = RUN_FAILED
    try:
        yield
        outcome = RUN_SUCCEEDED
    finally:
        with suppress(subprocess.TimeoutExpired):
            sender.communicate(input=outcome, timeout=settings.finish_s + GRACE_S)
        sender.kill()
        if sender.wait() != 0:
            say("Weights & Biases may lack some of this run. The run's own folder has it all.")


class Sender:
    """Sends the lines of a run's metrics.jsonl, its settings and some of its samples to W&B.

    A state file in the run's folder has the W&B run's "id", its entity and project as "place", and a digest of each
    line that was "sent". So after a resume, only lines that are new or have changed are sent.
    """

    def __init__(self, folder: Path, name: str, settings: WandbSettings) -> None:
        self._folder = folder
        self._name = name
        self._settings = settings
        self._wandb_run: Any = None
        self._sent_config = b""
        self._sent_metrics_stamp: tuple[int, int] | None = None
        """The size and modification time that metrics.jsonl had when it was last sent."""
        self._state = self._load_state()

    def send_news(self) -> None:
        """Sends whatever the run has written since the last call."""
        metrics_file = self._folder / METRICS_FILE
        if not metrics_file.exists() or not (self._folder / SETTINGS_FILE).exists():
            return
        file_status = metrics_file.stat()
        metrics_stamp = (file_status.st_size, file_status.st_mtime_ns)
        if metrics_stamp == self._sent_metrics_stamp:
            return
        if not self._wandb_run:
            self._wandb_run = self._start_wandb_run()
        self._send_config_if_changed()
        self._send_new_lines(metrics_file)
        self._save_state()
        self._sent_metrics_stamp = metrics_stamp

    def finish(self, exit_code: int) -> None:
        """Waits until W&B has all that was sent, and marks its run as finished or, if `exit_code` is not 0, failed."""
        if self._wandb_run:
            self._wandb_run.finish(exit_code)

    def _load_state(self) -> dict[str, Any]:
        """Returns the stored state if that is for the same W&B entity and project, and else a new one."""
        entity_and_project = [self._settings.entity, self._settings.project]
        stored_state: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            stored_state = json.loads((self._folder / WANDB_STATE_FILE).read_bytes())
        if stored_state.get("place") == entity_and_project:
            return stored_state
        wandb_run_id = os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex()
        return {"format": STATE_FORMAT, "place": entity_and_project, "id": wandb_run_id, "sent": []}

    def _save_state(self) -> None:
        write_atomically(self._folder / WANDB_STATE_FILE, json.dumps(self._state).encode())

    def _start_wandb_run(self) -> Any:
        """Starts or resumes the run at W&B, and returns wandb's object for it."""
        import wandb

        self._save_state()  # This comes first, or a crash would leave a run at W&B that no resume finds.
        # wandb is told to record no metadata, as the command line may hold a secret. It records no system statistics
        # either, as this process's machine is not the one that trains.
        quiet = wandb.Settings(silent=True, console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True)
        wandb_run = wandb.init(id=self._state["id"], resume="allow", settings=quiet, **self._init_options())
        if not wandb_run.offline:
            # `wandb_run.step` is how many lines W&B has received. Lines that were still queued when an earlier sender
            # ended never arrived, so they are taken off the list, to be sent again.
            del self._state["sent"][wandb_run.step :]

        # Each stage, such as the supervised warm-up before RL, has its metrics plotted against its own count of steps.
        # `STAGE_BY_STEP_KEY` maps the key of that count in metrics.jsonl, such as "warmup_step", to its stage.
        wandb_run.define_metric("*", step_metric=RL_STEP_KEY)
        for step_key, stage in STAGE_BY_STEP_KEY.items():
            if step_key != RL_STEP_KEY:
                wandb_run.define_metric(f"{stage}/*", step_metric=step_key)
        location = Path(wandb_run.dir).parent if wandb_run.offline else wandb_run.url
        say(f"Weights & Biases: {location}")
        return wandb_run

    def _init_options(self) -> dict[str, Any]:
        """Returns options for `wandb.init`. A setting overrides a WANDB_* variable, which overrides a default."""
        defaults = {"project": "raylrl", "name": self._name, "dir": str(cache_folder("wandb"))}
        options = {}
        for option, default in defaults.items():
            if not os.environ.get(f"WANDB_{option.upper()}"):
                options[option] = default
        return options | self._settings.model_dump(include={"project", "entity", "name", "tags"}, exclude_defaults=True)

    def _send_config_if_changed(self) -> None:
        config = (self._folder / SETTINGS_FILE).read_bytes()
        if config != self._sent_config:  # A resume rewrites the file.
            self._wandb_run.config.update(yaml.safe_load(config), allow_val_change=True)
            self._sent_config = config

    def _send_new_lines(self, metrics_file: Path) -> None:
        sent_digests = set(self._state["sent"])
        whole_lines = metrics_file.read_bytes().split(b"\n")[:-1]  # What follows the last newline is being written.
        for line in whole_lines:
            line_digest = hashlib.blake2b(line, digest_size=6).hexdigest()
            if line_digest in sent_digests:
                continue
            with suppress(json.JSONDecodeError):  # A line that raylrl did not write is skipped.
                metrics = json.loads(line)
                step_key = step_key_of(metrics)
                if step_key is not None:
                    self._log(metrics, step_key)
                    self._state["sent"].append(line_digest)

    def _log(self, metrics: dict[str, Any], step_key: str) -> None:
        """Sends one line of metrics, whose step is under `step_key`, with a table of samples if one is due."""
        step = metrics.pop(step_key)
        is_rl = step_key == RL_STEP_KEY
        prefix = "" if is_rl else f"{STAGE_BY_STEP_KEY[step_key]}/"
        entry = {step_key: step}
        for name, value in metrics.items():
            if value is not None:
                entry[prefix + name] = value

        samples_every = self._settings.samples_every
        if is_rl and samples_every:
            is_evaluation = "time/step_s" not in metrics  # Only the line of a training step has this metric.
            with suppress(OSError):  # After a resume, the samples may be gone, or be only in the run's bucket.
                if is_evaluation:
                    entry["eval/samples"] = _samples_table(self._folder / samples_file(step, "eval"))
                elif step == 1 or step % samples_every == 0:
                    training_samples = samples_file(step, "")  # Training's samples are in no subfolder.
                    entry["samples"] = _samples_table(self._folder / training_samples)
        self._wandb_run.log(entry)


def _samples_table(file: Path) -> Any:
    """Returns a `wandb.Table` of the first replies in a file of samples."""
    import wandb

    rows = []
    for line in file.read_bytes().splitlines()[:TABLE_ROWS]:
        sample = json.loads(line)
        rows.append([_table_cell(column, sample[column]) for column in TABLE_COLUMNS])
    return wandb.Table(list(TABLE_COLUMNS), rows)


def _table_cell(column: str, value: Any) -> Any:
    """Returns a sample's field in a form that a W&B table can show."""
    if column == "prompt":
        return "\n".join(f"{message['role']}: {message['content']}" for message in value)
    if column == "parts":  # These are the reply's own metrics, by name.
        return json.dumps(value)
    return value


def main(folder: str, name: str, settings_json: str) -> None:
    """Runs the sender's process, until the run has ended and all is sent, or `wandb.finish_s` has passed since then."""
    settings = WandbSettings.model_validate_json(settings_json)
    run_ended = threading.Event()
    run_succeeded = False

    def wait_for_run_to_end() -> None:
        # Standard input ends when the run does, however that ends. It holds the outcome if the run had time to say it.
        nonlocal run_succeeded
        run_succeeded = os.read(STDIN_FD, 1) == RUN_SUCCEEDED
        run_ended.set()
        time.sleep(settings.finish_s)
        os._exit(1)  # The time is up. wandb's client would retry for ever, and only this ends it from a thread.

    threading.Thread(target=wait_for_run_to_end, daemon=True).start()
    sender = Sender(Path(folder), name, settings)
    is_failing = False
    has_run_ended = False
    while not has_run_ended:
        has_run_ended = run_ended.wait(RETRY_S if is_failing else LOOK_EVERY_S)
        try:
            sender.send_news()
            is_failing = False
        except Exception as error:  # wandb's client raises many unrelated types.
            if not is_failing:
                say(f"Weights & Biases failed: {first_line(error).rstrip('.')}. The run goes on, and will try again.")
            is_failing = True
    sender.finish(exit_code=0 if run_succeeded else 1)
    sys.exit(1 if is_failing else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
