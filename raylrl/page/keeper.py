"""Rewrites a run's page as the run goes on, in a thread. A page that cannot be written never stops a run."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raylrl.console import say
from raylrl.errors import first_line
from raylrl.page.document import ShownRun, document
from raylrl.storage import Store, write_whole

PAGE = "report.html"
WRITE_EVERY_S, MAX_WAIT_S, LAST_WRITE_S = 15, 600, 30
MAX_TIME_SHARE = 0.02


class PageKeeper:
    def __init__(self, name: str, local: Path, stores: Sequence[Store]) -> None:
        self._local, self._read_anew = local, lambda: ShownRun(name, stores)
        self._run, self._ended = self._read_anew(), threading.Event()
        self._shown: tuple[int, int] | None = None
        self._has_warned = False

    def forget(self) -> None:
        """After a rollback, as a step's samples are then others."""
        self._run, self._shown = self._read_anew(), None

    @contextmanager
    def kept_up_to_date(self, is_ours: Callable[[], bool]) -> Iterator[None]:
        writer = threading.Thread(target=self._write_until_ended, args=[is_ours], daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._ended.set()
            writer.join(LAST_WRITE_S)

    def _write_until_ended(self, is_ours: Callable[[], bool]) -> None:
        took_s, is_last = 0.0, False
        while not is_last:
            is_last = self._ended.wait(min(max(WRITE_EVERY_S, took_s / MAX_TIME_SHARE), MAX_WAIT_S))
            started = time.monotonic()
            try:
                if is_ours():
                    self._write()
            except Exception as error:
                if not self._has_warned:
                    say(f"{PAGE} was not written: {first_line(error)}. `raylrl view` makes it at any time.")
                self._has_warned = True
            took_s = time.monotonic() - started

    def _write(self) -> None:
        if not all((self._local / it).exists() for it in ("metrics.jsonl", "config.yaml")):
            return
        status = (self._local / "metrics.jsonl").stat()
        if (stamp := (status.st_size, status.st_mtime_ns)) != self._shown:
            write_whole(self._local / PAGE, document([self._run]))
            self._shown = stamp
