"""Sends a run to Weights & Biases, from a process that follows the run's folder. Training never waits for it.

It is a process because wandb's calls cannot be cancelled: on a silent server they would hold a thread, and the run's
exit, for ever. That also lets the last metrics go out after the driver has been killed.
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

from raylrl.config.settings import WandbSettings
from raylrl.console import say
from raylrl.errors import first_line
from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder
from raylrl.report.page.curves import SECTIONS
from raylrl.store.folder import METRICS, SETTINGS, WANDB_STATE, samples_file

GRACE_S = 10
FORMAT = 1
LOOK_EVERY_S, RETRY_S = 3, 60
TABLE_ROWS = 256
COLUMNS = ("step", "row_id", "model", "group", "prompt", "text", "reward", "advantage", "parts", "verdict", "dropped")


@contextmanager
def tracked(settings: WandbSettings, folder: Path, name: str) -> Iterator[None]:
    if not settings.is_on:
        yield
        return
    command = [sys.executable, "-m", "raylrl.report.tracker", str(folder), name, json.dumps(settings.model_dump())]
    # In a session of its own, as Ctrl-C must not end it before the run has saved.
    sender = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    exit_code = b"1"
    try:
        yield
        exit_code = b"0"
    finally:
        with suppress(subprocess.TimeoutExpired):
            sender.communicate(exit_code, settings.finish_s + GRACE_S)
        sender.kill()
        if sender.wait():
            say("Weights & Biases may lack some of this run. The run's own folder has it all.")


class Sender:
    """Remembers the lines that it has sent by their digests, so a resume sends only new or redone ones."""

    def __init__(self, folder: Path, name: str, settings: WandbSettings) -> None:
        self._folder, self._name, self._settings = folder, name, settings
        self._run: Any = None
        self._config = b""
        self._seen: tuple[int, int] | None = None
        place, stored = [settings.entity, settings.project], {}
        with suppress(OSError, ValueError):
            stored = json.loads((folder / WANDB_STATE).read_bytes())
        new = {
            "format": FORMAT,
            "place": place,
            "id": os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex(),
            "sent": [],
        }
        self._state: dict[str, Any] = stored if stored.get("place") == place else new

    def send_news(self) -> None:
        if not all((self._folder / it).exists() for it in (METRICS, SETTINGS)):
            return
        status = (self._folder / METRICS).stat()
        if (stamp := (status.st_size, status.st_mtime_ns)) == self._seen:
            return
        self._run = self._run or self._begin()
        if (config := (self._folder / SETTINGS).read_bytes()) != self._config:  # A resume rewrites it.
            self._run.config.update(yaml.safe_load(config), allow_val_change=True)
            self._config = config
        sent = set(self._state["sent"])
        for line in (self._folder / METRICS).read_bytes().split(b"\n")[:-1]:
            if (name := hashlib.blake2b(line, digest_size=6).hexdigest()) not in sent:
                with suppress(json.JSONDecodeError, StopIteration):  # It is not ours.
                    self._log(json.loads(line))
                    self._state["sent"].append(name)
        self._remember()
        self._seen = stamp

    def finish(self, exit_code: int) -> None:
        if self._run:
            self._run.finish(exit_code)

    def _begin(self) -> Any:
        import wandb

        self._remember()  # First, or a crash would leave a run there that no resume finds.
        given = self._settings.model_dump(include={"project", "entity", "name", "tags"}, exclude_defaults=True)
        unset: dict[str, Any] = {"project": "raylrl", "name": self._name, "dir": str(cache_folder("wandb"))}
        options = {key: it for key, it in unset.items() if not os.environ.get(f"WANDB_{key.upper()}")} | given
        # The command line may hold a secret, and this process's machine is not the one that trains.
        quiet = wandb.Settings(silent=True, console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True)
        run = wandb.init(id=self._state["id"], resume="allow", settings=quiet, **options)
        if not run.offline:  # The lines that were still queued when an earlier start ended never arrived.
            del self._state["sent"][run.step :]
        run.define_metric("*", step_metric="step")
        for counter, stage in (it for it in SECTIONS.items() if it[0] != "step"):
            run.define_metric(f"{stage}/*", step_metric=counter)
        say(f"Weights & Biases: {Path(run.dir).parent if run.offline else run.url}")
        return run

    def _log(self, metrics: dict[str, Any]) -> None:
        counter = next(it for it in SECTIONS if it in metrics)
        step, prefix, every = (
            metrics.pop(counter),
            f"{SECTIONS[counter]}/" * (counter != "step"),
            self._settings.samples_every,
        )
        entry = {counter: step} | {prefix + key: it for key, it in metrics.items() if it is not None}
        is_evaluation = "time/step_s" not in metrics
        if counter == "step" and every and (is_evaluation or step == 1 or step % every == 0):
            with suppress(OSError):  # A resume has removed them, or left them in a bucket.
                table = self._table(self._folder / samples_file(step, "eval" if is_evaluation else ""))
                entry["eval/samples" if is_evaluation else "samples"] = table
        self._run.log(entry)

    @staticmethod
    def _table(file: Path) -> Any:
        import wandb

        samples = map(json.loads, file.read_bytes().splitlines()[:TABLE_ROWS])
        return wandb.Table(list(COLUMNS), [[_cell(key, it[key]) for key in COLUMNS] for it in samples])

    def _remember(self) -> None:
        write_whole(self._folder / WANDB_STATE, json.dumps(self._state).encode())


def _cell(column: str, value: Any) -> Any:
    if column == "prompt":
        return "\n".join(f"{it['role']}: {it['content']}" for it in value)
    return json.dumps(value) if column == "parts" else value


def main(folder: str, name: str, settings_json: str) -> None:
    settings, ended, told = WandbSettings.model_validate_json(settings_json), threading.Event(), []

    def await_the_end() -> None:
        """Standard input ends when the run does, however that ends, and holds its exit status if there was time."""
        told.append(os.read(0, 1))
        ended.set()
        time.sleep(settings.finish_s)
        os._exit(1)  # Its client would retry for ever.

    threading.Thread(target=await_the_end, daemon=True).start()
    sender, is_failing, is_last = Sender(Path(folder), name, settings), False, False
    while not is_last:
        is_last = ended.wait(RETRY_S if is_failing else LOOK_EVERY_S)
        try:
            sender.send_news()
            is_failing = False
        except Exception as error:  # Its client raises many unrelated types.
            if not is_failing:
                say(f"Weights & Biases failed: {first_line(error).rstrip('.')}. The run goes on, and will try again.")
            is_failing = True
    sender.finish(0 if told == [b"0"] else 1)
    sys.exit(1 if is_failing else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
