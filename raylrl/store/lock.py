"""Lets only one run at a time hold an output folder or bucket.

The holder rewrites a lock file there every few seconds, so the lock of a crashed run lapses. No clocks are compared: a
newcomer watches whether the file still changes. The file also records what the run has spent of its budget, so that
the totals survive a crash, and what the run is doing, for `raylrl status`.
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
from raylrl.store.checkpoints import FrozenRecord, Spent

LOCK_FILE = "raylrl-lock.json"
RENEW_S = 5.0
"""How often the holder rewrites the file."""
LAPSE_S = 30.0
"""How long the file must stay unchanged before its holder counts as dead."""
SETTLE_S = 0.2
"""The least time that a newcomer waits after its first write, to see whether another newcomer has overwritten it."""
READS_PER_RENEWAL = 5
"""How often in each `RENEW_S` a newcomer reads the file, while it watches for a change."""
TOKEN_BYTES = 8
NO_FILE = ""
"""The token of the record that stands for a lock file that is missing or unreadable."""


class LockRecord(FrozenRecord):
    """The content of the lock file."""

    format: int = 1
    token: str | None = None
    """A random name for the holder. It is None once the holder has given the lock up."""
    host: str = ""
    pid: int = 0
    process: str | None = None
    """What `_process_identity` gives for the holder."""
    renewals: int = 0
    """A counter that makes the file change with every renewal."""
    spent: Spent = Spent()
    doing: list[str] = []
    """The run's present phase, and then a sentence for each thing that the run has been waiting for unusually long."""


class RunLock:
    """The lock on one output, as one process sees it."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._store = Store(place)
        pid = os.getpid()
        self._ours = LockRecord(
            token=os.urandom(TOKEN_BYTES).hex(), host=socket.gethostname(), pid=pid, process=_process_identity(pid)
        )
        """The record that this process writes."""
        self.is_lost = False
        """Whether another run has been seen to take the lock over."""

    def acquire(self) -> Spent:
        """Takes the lock, and returns what its earlier holders have spent. Raises if a live run holds it."""
        earlier_record = self._read()
        if self._has_live_holder(earlier_record):
            raise self._in_use_error(earlier_record)
        self._ours = self._ours.replace(spent=earlier_record.spent)
        write_started = time.monotonic()
        self._write(self._ours)
        write_s = time.monotonic() - write_started
        # Of two runs that start at once, the later writer wins. A slow store gets longer to show the other's write.
        time.sleep(max(SETTLE_S, 2 * write_s))
        present_record = self._read()
        if present_record.token != self._ours.token:
            raise self._in_use_error(present_record)
        return earlier_record.spent

    @contextmanager
    def keep_renewed(self, read_status: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Renews the lock from a thread for as long as the context lasts, and then gives the lock up.

        `read_status` returns a dictionary with the present values of the record's fields `spent` and `doing`.
        """
        has_ended = threading.Event()

        def renew_until_ended() -> None:
            while not has_ended.wait(RENEW_S):
                self._ours = self._ours.replace(renewals=self._ours.renewals + 1, **read_status())
                self._write_unless_lost(self._ours)

        renewer = threading.Thread(target=renew_until_ended, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            has_ended.set()
            renewer.join()
            self._write_unless_lost(LockRecord(token=None, spent=read_status()["spent"]))

    def holder(self) -> LockRecord | None:
        """Returns the record of the live run that holds the lock, or None if none does."""
        record = self._read()
        return record if self._has_live_holder(record) else None

    def check_still_held(self) -> None:
        """Raises if another run has taken the lock over, after which this run must write nothing more.

        That can happen to a run that was frozen, or cut off from its storage, for longer than `LAPSE_S`.
        """
        if not self.is_lost and self._read().token not in (self._ours.token, NO_FILE):
            self.is_lost = True
        if self.is_lost:
            raise RunError(f"Another run has taken over {self._place}.")

    def remove_if_only_file(self) -> None:
        """Removes the lock file if nobody holds it and it is the only file, so that an unused output is left empty."""
        with suppress(RunError):
            if list(self._store.list_entries()) == [LOCK_FILE] and not self._read().token:
                self._store.remove(LOCK_FILE)

    def _write_unless_lost(self, record: LockRecord) -> None:
        with suppress(RunError):
            self.check_still_held()
            self._write(record)

    def _has_live_holder(self, record: LockRecord) -> bool:
        """Returns whether a live run holds this record. For a run on another machine, this may take `LAPSE_S`."""
        if not record.token:
            return False
        if _in_same_namespace(self._ours.process, record.process):
            # The holder's process can be looked up directly, so there is no need to watch the file.
            return _process_identity(record.pid) == record.process
        say(f"A run on {record.host} held this output. Watching for up to {LAPSE_S:g} s whether it still does.")
        deadline = time.monotonic() + LAPSE_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / READS_PER_RENEWAL)
            present_record = self._read()
            if present_record != record:  # The holder has renewed the lock, or has given it up.
                return bool(present_record.token)
        return False

    def _read(self) -> LockRecord:
        with suppress(ValidationError):
            if self._store.has(LOCK_FILE):
                return LockRecord.model_validate_json(self._store.read(LOCK_FILE))
        return LockRecord(token=NO_FILE)

    def _write(self, record: LockRecord) -> None:
        self._store.write(LOCK_FILE, record.model_dump_json().encode())

    def _in_use_error(self, record: LockRecord) -> UsageError:
        return UsageError(
            f"{self._place} is in use by a run on {record.host}, process {record.pid}. "
            "Stop it, or choose another output."
        )


def _process_identity(pid: int) -> str | None:
    """Returns "NAMESPACE START", which tells a process from any other with its pid, or None if it is not running.

    NAMESPACE is the host's name and the time when process 1 began, so it differs between containers and between boots.
    START is the time when the process itself began.
    """
    try:
        first_process = psutil.Process(1)
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return f"{socket.gethostname()}/{first_process.create_time()} {process.create_time()}"
    except psutil.Error:
        return None


def _in_same_namespace(identity: str | None, other_identity: str | None) -> bool:
    """Returns whether two processes are in the same namespace, so that each can look the other up by its pid."""
    if not identity or not other_identity:
        return False
    namespace, _, _start = identity.partition(" ")
    other_namespace, _, _other_start = other_identity.partition(" ")
    return namespace == other_namespace
