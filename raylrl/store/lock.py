"""One run at a time holds an output. It rewrites a file there every few seconds, so a crashed run's lock lapses.

No clocks are compared: a newcomer watches whether the file still changes. The file also carries what the run has
spent, which a crash must not forget.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from pydantic import ValidationError

from raylrl.console import say
from raylrl.errors import RunError, UsageError
from raylrl.filesystem import Store
from raylrl.store.checkpoints import Spent, Stored

LOCK_FILE = "raylrl-lock.json"
RENEW_S, LAPSE_S, SETTLE_S = 5.0, 30.0, 0.2


class LockRecord(Stored):
    format: int = 1
    token: str | None = None
    """None once it has been given up."""
    host: str = ""
    pid: int = 0
    process: str | None = None
    """Tells this process from any other, if the reader sees the same processes as the writer."""
    renewals: int = 0
    spent: Spent = Spent()
    doing: list[str] = []
    """Its phase, and anything that it has long waited for."""


class RunLock:
    def __init__(self, place: str) -> None:
        self._place, self._store = place, Store(place)
        pid = os.getpid()
        self._ours = LockRecord(token=os.urandom(8).hex(), host=socket.gethostname(), pid=pid, process=_identity(pid))
        self.is_lost = False

    def acquire(self) -> Spent:
        """Returns what earlier holders have spent."""
        earlier = self._read()
        if earlier.token and self._is_live(earlier):
            raise self._refusal(earlier)
        started, self._ours = time.monotonic(), self._ours.replace(spent=earlier.spent)
        self._write(self._ours)
        time.sleep(max(SETTLE_S, 2 * (time.monotonic() - started)))  # Of two that start at once, the later writer wins.
        if (found := self._read()).token != self._ours.token:
            raise self._refusal(found)
        return earlier.spent

    @contextmanager
    def renewed(self, news: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """`news` gives the record's `spent` and `doing`."""
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(RENEW_S):
                self._ours = self._ours.replace(renewals=self._ours.renewals + 1, **news())
                self._write_unless_lost(self._ours)

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            self._write_unless_lost(LockRecord(spent=news()["spent"]))

    def holder(self) -> LockRecord | None:
        """The record of the run that is alive and holds it, if one does."""
        record = self._read()
        return record if record.token and self._is_live(record) else None

    def confirm(self) -> None:
        """A run that was frozen or cut off for long may have been replaced, and must then write nothing more."""
        self.is_lost = self.is_lost or self._read().token not in (self._ours.token, "")
        if self.is_lost:
            raise RunError(f"Another run has taken over {self._place}.")

    def remove_if_alone(self) -> None:
        """A run that wrote nothing else leaves nothing."""
        with suppress(RunError):
            if list(self._store.listing()) == [LOCK_FILE] and not self._read().token:
                self._store.remove(LOCK_FILE)

    def _write_unless_lost(self, record: LockRecord) -> None:
        with suppress(RunError):
            self.confirm()
            self._write(record)

    def _is_live(self, record: LockRecord) -> bool:
        ours = self._ours.process
        if ours and record.process and ours.partition(" ")[0] == record.process.partition(" ")[0]:
            return _identity(record.pid) == record.process
        say(f"A run on {record.host} held this output. Watching for up to {LAPSE_S:g} s whether it still does.")
        deadline = time.monotonic() + LAPSE_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 5)
            if (now := self._read()) != record:
                return bool(now.token)
        return False

    def _read(self) -> LockRecord:
        """With an empty token, if the file is gone or unreadable."""
        with suppress(ValidationError):
            if self._store.has(LOCK_FILE):
                return LockRecord.model_validate_json(self._store.read(LOCK_FILE))
        return LockRecord(token="")

    def _write(self, record: LockRecord) -> None:
        self._store.write(LOCK_FILE, record.model_dump_json().encode())

    def _refusal(self, record: LockRecord) -> UsageError:
        return UsageError(
            f"{self._place} is in use by a run on {record.host}, process {record.pid}. "
            "Stop it, or choose another output."
        )


def _identity(pid: int) -> str | None:
    """Names the host and its process namespace, by when process 1 began, and after a space, when this process did."""
    try:
        first, process = psutil.Process(1), psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return f"{socket.gethostname()}/{first.create_time()} {process.create_time()}"
    except psutil.Error:
        return None
