"""One run at a time holds an output. It rewrites a file there every few seconds, so a crashed run's hold lapses.

No clocks are compared: a newcomer watches whether the file still changes. The file also carries what the run has
spent, which a crash must not forget.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from raylrl.checkpoints.manifest import Spent, Stored
from raylrl.console import say
from raylrl.errors import RunError, UsageError
from raylrl.storage import store_at

FILE = "raylrl-lock.json"
RENEW_S, LAPSE_S, SETTLE_S = 5.0, 30.0, 0.2


class Hold(Stored):
    format: int = 1
    token: str | None = None
    """None once it has been given up."""
    host: str = ""
    pid: int = 0
    process: str | None = None
    """Tells this process from any other, if the reader sees the same processes as the writer."""
    renewals: int = 0
    spent: Spent = Spent()


class Lease:
    def __init__(self, place: str) -> None:
        self._place, self._store = place, store_at(place)
        pid = os.getpid()
        self._ours = Hold(token=os.urandom(8).hex(), host=socket.gethostname(), pid=pid, process=_identity(pid))
        self.is_lost = False

    def take(self) -> Spent:
        """Returns what earlier holders have spent."""
        earlier = self._read()
        if earlier.token and self._is_live(earlier):
            raise self._refusal(earlier)
        started, self._ours = time.monotonic(), self._ours.but(spent=earlier.spent)
        self._write(self._ours)
        time.sleep(max(SETTLE_S, 2 * (time.monotonic() - started)))  # Of two that start at once, the later writer wins.
        if (found := self._read()).token != self._ours.token:
            raise self._refusal(found)
        return earlier.spent

    @contextmanager
    def kept(self, spent: Callable[[], Spent]) -> Iterator[None]:
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(RENEW_S):
                self._ours = self._ours.but(renewals=self._ours.renewals + 1, spent=spent())
                self._write_unless_lost(self._ours)

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            self._write_unless_lost(Hold(spent=spent()))

    def confirm(self) -> None:
        """A run that was frozen or cut off for long may have been replaced, and must then write nothing more."""
        self.is_lost = self.is_lost or self._read().token not in (self._ours.token, "")
        if self.is_lost:
            raise RunError(f"Another run has taken over {self._place}.")

    def remove_if_alone(self) -> None:
        """A run that wrote nothing else leaves nothing."""
        with suppress(RunError):
            if self._store.names() == [FILE] and not self._read().token:
                self._store.remove(FILE)

    def _write_unless_lost(self, hold: Hold) -> None:
        with suppress(RunError):
            self.confirm()
            self._write(hold)

    def _is_live(self, hold: Hold) -> bool:
        ours = self._ours.process
        if ours and hold.process and ours.partition(" ")[0] == hold.process.partition(" ")[0]:
            return _identity(hold.pid) == hold.process
        say(f"A run on {hold.host} held this output. Watching for up to {LAPSE_S:g} s whether it still does.")
        deadline = time.monotonic() + LAPSE_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 5)
            if (now := self._read()) != hold:
                return bool(now.token)
        return False

    def _read(self) -> Hold:
        """With an empty token, if the file is gone or unreadable."""
        with suppress(ValidationError):
            if self._store.has(FILE):
                return Hold.model_validate_json(self._store.read(FILE))
        return Hold(token="")

    def _write(self, hold: Hold) -> None:
        self._store.write(FILE, hold.model_dump_json().encode())

    def _refusal(self, hold: Hold) -> UsageError:
        return UsageError(
            f"{self._place} is in use by a run on {hold.host}, process {hold.pid}. Stop it, or choose another output."
        )


def _identity(pid: int) -> str | None:
    """The machine's boot and its namespace of process ids, then the tick at which the process began. Only on Linux."""
    try:
        boot, space = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), Path("/proc/self/ns/pid").readlink()
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else f"{boot}/{space} {fields[18]}"
