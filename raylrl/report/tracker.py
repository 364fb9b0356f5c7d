"""Starts and ends the process that sends a run to Weights & Biases. Training never waits for it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raylrl.config.settings import WandbSettings
from raylrl.console import say

STATE = "wandb.json"
GRACE_S = 10


@contextmanager
def tracked(settings: WandbSettings, folder: Path, name: str) -> Iterator[None]:
    if not settings.is_on:
        yield
        return
    command = [sys.executable, "-m", "raylrl.report.wandb_sender", str(folder), name, json.dumps(settings.model_dump())]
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
