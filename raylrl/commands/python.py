"""`raylrl.train` and `raylrl.evaluate`: Python functions that run the commands `raylrl run` and `raylrl eval`.

Settings are given as keywords. Where the command line names a file, a caller may pass the rows or the function itself.

Each call runs the command in a process of its own. So a call works from any thread and inside an event loop, and leaves
no GPU memory in a notebook's kernel. The run that it makes can be resumed and inspected like any other.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from raylrl.cluster.connection import configured_ray_address
from raylrl.commands.python_values import to_json_settings
from raylrl.errors import RunError, UsageError
from raylrl.store.saved_run import SavedRun

ERROR_PREFIX = "raylrl: "  # The command's last message begins with this if the command fails.
EXIT_BAD_INPUT = 2  # The command's exit status for bad settings or rows.
KEPT_STDERR_LINES = 200
# This program starts a local Ray cluster, prints its address, and keeps it up until its standard input is closed.
HOLD_A_CLUSTER = "from raylrl.cluster.connection import hold_own_cluster; hold_own_cluster()"
CLUSTER_STOP_TIMEOUT_S = 30


class LocalCluster(NamedTuple):
    process: subprocess.Popen[str]
    """The process that runs `HOLD_A_CLUSTER`."""
    address: str


_started_clusters: list[LocalCluster] = []  # Only the last of them may still be up.
_cluster_lock = threading.Lock()


def train(**settings: Any) -> SavedRun:
    """Trains as `raylrl run` does, and returns the finished run.

    Raises `UsageError` for bad settings or rows, and `RunError` for any other failure.
    """
    run_folder = _run_command("run", settings)
    return SavedRun(run_folder)


def evaluate(**settings: Any) -> dict[str, float | None]:
    """Evaluates a model as `raylrl eval` does, and returns the eval/* metrics."""
    return dict(json.loads(_run_command("eval", settings)))


def load_run(folder: str | Path) -> SavedRun:
    """Returns the run that is stored in `folder`."""
    return SavedRun.open(folder)


def _run_command(name: str, settings: dict[str, Any]) -> str:
    """Runs `raylrl NAME` with these settings, and returns the last line of its standard output.

    The command's progress is copied to `sys.stderr`, which in a notebook is the cell.
    """
    config_text = json.dumps(to_json_settings(settings), ensure_ascii=False)  # JSON is valid YAML.
    environment = os.environ | {"RAY_ADDRESS": _cluster_address(), "PYTHONIOENCODING": "utf-8"}
    # Standard output goes to a file. A pipe would block the command once it was full, as it is read only at the end.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stdout_file:
        process = _start_python(
            "-m", "raylrl", name, "config=/dev/stdin", env=environment, stdout=stdout_file, stderr=subprocess.PIPE
        )
        _send_config_and_wait(process, config_text)
        stdout_file.seek(0)
        return stdout_file.read().splitlines()[-1]


def _send_config_and_wait(process: subprocess.Popen[str], config_text: str) -> None:
    """Gives the command its settings, and waits for it to end. Raises if it fails, or is interrupted."""
    assert process.stdin and process.stderr
    last_stderr_lines = deque[str](maxlen=KEPT_STDERR_LINES)
    was_interrupted = False
    with process:
        with suppress(BrokenPipeError), process.stdin:  # If the command has ended already, its standard error says why.
            process.stdin.write(config_text)
        while process.returncode is None:
            try:
                for line in process.stderr:
                    last_stderr_lines.append(line)
                    sys.stderr.write(line)
                process.wait()
            except KeyboardInterrupt:
                # Each interrupt is passed on. The run saves a checkpoint at the first, and stops at once at the second.
                was_interrupted = True
                process.send_signal(signal.SIGINT)
    if was_interrupted:
        raise KeyboardInterrupt
    if process.returncode:
        raise _error_of_command(process.returncode, last_stderr_lines)


def _error_of_command(exit_status: int, stderr_lines: Iterable[str]) -> RunError:
    """Returns an exception with the command's last message, or with all of `stderr_lines` if it crashed without one."""
    stderr_text = "\n" + "".join(stderr_lines)
    _, _, last_message = stderr_text.rpartition(f"\n{ERROR_PREFIX}")
    message = last_message.strip() or f"The command ended with exit status {exit_status}."
    if exit_status == EXIT_BAD_INPUT:
        return UsageError(message)
    return RunError(message)


def _cluster_address() -> str:
    """Returns the address of a running Ray cluster. If there is none, starts one that lasts as long as this process."""
    # Importing Ray is slow, and a process that has not imported it cannot be connected.
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return str(sys.modules["ray"].get_runtime_context().gcs_address)
    with _cluster_lock:
        own_cluster_is_up = bool(_started_clusters) and _started_clusters[-1].process.poll() is None
        if not own_cluster_is_up:
            address = configured_ray_address()  # This is $RAY_ADDRESS, or that of a cluster from `ray start`.
            if address:
                return address
            _started_clusters.append(_start_cluster())
        return _started_clusters[-1].address


def _start_cluster() -> LocalCluster:
    process = _start_python("-c", HOLD_A_CLUSTER, stdout=subprocess.PIPE)
    atexit.register(_stop_cluster, process)
    assert process.stdout
    address = process.stdout.readline().strip()
    if not address:
        raise RunError("Ray did not start. Its own error is on this process's standard error.")
    return LocalCluster(process, address)


def _stop_cluster(process: subprocess.Popen[str]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=CLUSTER_STOP_TIMEOUT_S)  # This closes its standard input, and waits for it to end.


def _start_python(*arguments: str, **options: Any) -> subprocess.Popen[str]:
    """Starts this Python with `arguments`, with a pipe to its standard input. `options` are for `Popen`."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        start_new_session=True,  # Otherwise a notebook's interrupts would reach the new process directly.
        encoding="utf-8",
        errors="replace",
        **options,
    )
