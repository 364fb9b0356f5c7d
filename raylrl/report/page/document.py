"""Puts the page together from a run's metrics and samples, and keeps it up to date while the run goes on."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import Any

import yaml

from raylrl.console import say
from raylrl.errors import first_line
from raylrl.filesystem import Store, last_name, write_whole
from raylrl.report.page.curves import concerns, read_series
from raylrl.report.page.samples import MAX_BYTES, Chunk, SampleChunks, read_first
from raylrl.store.folder import PAGE
from raylrl.store.output import Output

HERE = Path(__file__).parent
SCRIPTS = ("dom.js", "charts.js", "samples.js", "main.js")
LIBRARY = "plotly/plotly-basic.min.js"  # The plotly package has only the full bundle, which is slow to start.
WRITE_EVERY_S, MAX_WAIT_S, LAST_WRITE_S = 15, 600, 30
MAX_TIME_SHARE = 0.02


class RunView:
    def __init__(self, name: str, stores: Sequence[Store], max_bytes: int = MAX_BYTES) -> None:
        self._name, self._stores, self._samples = name, stores, SampleChunks(stores, max_bytes)

    def facts_and_chunks(self) -> tuple[dict[str, Any], list[Chunk]]:
        has_metrics = any(it.has("metrics.jsonl") for it in self._stores)
        series = read_series(read_first(self._stores, "metrics.jsonl") if has_metrics else b"")
        settings = yaml.safe_load(read_first(self._stores, "config.yaml"))
        chunks = self._samples.chunks()
        facts = {
            "name": self._name,
            "settings": settings,
            "series": series,
            "concerns": list(concerns(series["rl"])),
            "chunks": [{"kind": it.kind, "step": it.step, "replies": it.replies} for it in chunks],
            "stride": self._samples.stride,
        }
        return facts, chunks


def document(runs: Sequence[RunView]) -> bytes:
    shown, chunks_by_run = zip(*(it.facts_and_chunks() for it in runs), strict=True)
    facts = {"written": time.strftime("%Y-%m-%d %H:%M:%S %Z"), "runs": shown}
    page = Template(_own("page.html")).substitute(
        style=_own("page.css"),
        facts=json.dumps(facts, default=str).replace("<", "\\u003c"),  # No text can end the element that holds it.
        library=_own(LIBRARY),
        script="\n".join(map(_own, SCRIPTS)),
        chunks="\n".join(_elements(chunks_by_run)),
    )
    return page.encode()


def _elements(chunks_by_run: Sequence[list[Chunk]]) -> Iterator[str]:
    """The samples end the page, those shown first in front, so that it is drawn while the rest are still being read."""
    for number, chunks in enumerate(chunks_by_run):
        for it in sorted(chunks, key=lambda it: (it.kind == "train", -it.step)):
            yield f'<template id="{number}-{it.kind}-{it.step}">{it.content}</template>'


def _own(name: str) -> str:
    return (HERE / name).read_text("utf-8")


class PageWriter:
    """Rewrites a run's page from a thread. A page that cannot be written never stops a run."""

    def __init__(self, output: Output) -> None:
        self._output, self._local, self._ended = output, output.local_folder, threading.Event()
        self._run, self._rollbacks = self._new_view(), output.rollbacks
        self._shown: tuple[int, int] | None = None
        self._has_warned = False

    def _new_view(self) -> RunView:
        return RunView(last_name(self._output.destination), self._output.stores)

    @contextmanager
    def running(self) -> Iterator[None]:
        writer = threading.Thread(target=self._write_until_ended, daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._ended.set()
            writer.join(LAST_WRITE_S)

    def _write_until_ended(self) -> None:
        took_s, is_last = 0.0, False
        while not is_last:
            is_last = self._ended.wait(min(max(WRITE_EVERY_S, took_s / MAX_TIME_SHARE), MAX_WAIT_S))
            started = time.monotonic()
            try:
                if self._output.may_write():
                    self._write()
            except Exception as error:
                if not self._has_warned:
                    say(f"{PAGE} was not written: {first_line(error)}. `raylrl view` makes it at any time.")
                self._has_warned = True
            took_s = time.monotonic() - started

    def _write(self) -> None:
        if not all((self._local / it).exists() for it in ("metrics.jsonl", "config.yaml")):
            return
        if self._rollbacks != self._output.rollbacks:  # The steps that were done again have other samples.
            self._run, self._rollbacks, self._shown = self._new_view(), self._output.rollbacks, None
        status = (self._local / "metrics.jsonl").stat()
        if (stamp := (status.st_size, status.st_mtime_ns)) != self._shown:
            write_whole(self._local / PAGE, document([self._run]))
            self._shown = stamp
