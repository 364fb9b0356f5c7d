"""`raylrl.train` and `raylrl.evaluate`: the commands, with keywords for settings and Python's objects for files.

Each call runs the command in a process of its own. So it works from any thread and inside an event loop, leaves no GPU
memory in a notebook's kernel, and is resumed, forked and inspected like any other run.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from raylrl.cluster.connection import configured_address
from raylrl.commands.python_values import as_settings
from raylrl.errors import RunError, UsageError
from raylrl.store.saved_run import SavedRun

ERROR_PREFIX, KEPT_LINES = "raylrl: ", 200
HOLD_A_CLUSTER = "from raylrl.cluster.connection import hold_own_cluster; hold_own_cluster()"

_own_cluster: list[tuple[subprocess.Popen[str], str]] = []
_starting = threading.Lock()


def train(**settings: Any) -> SavedRun:
    """`raylrl run`. Raises `UsageError` for bad settings or rows, and `RunError` for any other failure."""
    return SavedRun(_command("run", settings))


def evaluate(**settings: Any) -> dict[str, float | None]:
    """`raylrl eval`. Returns the eval/* metrics."""
    return dict(json.loads(_command("eval", settings)))


def load_run(folder: str | Path) -> SavedRun:
    return SavedRun.open(folder)


def _command(name: str, settings: dict[str, Any]) -> str:
    """Returns its last line of output. Its progress goes to `sys.stderr`, which in a notebook is the cell."""
    given, errors = json.dumps(as_settings(settings), ensure_ascii=False), deque[str](maxlen=KEPT_LINES)
    environment = os.environ | {"RAY_ADDRESS": _cluster(), "PYTHONIOENCODING": "utf-8"}
    process = _start("-m", "raylrl", name, "config=/dev/stdin", env=environment, stderr=subprocess.PIPE)
    assert process.stdin and process.stdout and process.stderr
    is_interrupted = False
    with process:
        with process.stdin:
            process.stdin.write(given)
        while process.returncode is None:
            try:
                for line in process.stderr:
                    errors.append(line)
                    sys.stderr.write(line)
                process.wait()
            except KeyboardInterrupt:  # The run saves at the first, and stops at once at the second.
                is_interrupted = True
                process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    if is_interrupted:
        raise KeyboardInterrupt
    if process.returncode:
        message = f"\n{''.join(errors)}".rpartition(f"\n{ERROR_PREFIX}")[2].strip()
        raise (UsageError if process.returncode == 2 else RunError)(message or f"It ended with {process.returncode}.")
    return output.splitlines()[-1]


def _cluster() -> str:
    """The address of the one that is running, or else of our own, which lasts as long as this process."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return str(sys.modules["ray"].get_runtime_context().gcs_address)
    with _starting:
        if not (_own_cluster and _own_cluster[-1][0].poll() is None):
            if address := configured_address():
                return address
            holder = _start("-c", HOLD_A_CLUSTER)
            atexit.register(_stop, holder)
            assert holder.stdout
            if not (address := holder.stdout.readline().strip()):
                raise RunError("Ray did not start. Its own error is on this process's standard error.")
            _own_cluster.append((holder, address))
        return _own_cluster[-1][1]


def _start(*arguments: str, **options: Any) -> subprocess.Popen[str]:
    """In a session of its own, as a notebook sends its interrupts to all processes in the kernel's."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, start_new_session=True, encoding="utf-8", errors="replace", **pipes, **options)


def _stop(holder: subprocess.Popen[str]) -> None:
    with suppress(subprocess.TimeoutExpired):
        holder.communicate(timeout=30)
