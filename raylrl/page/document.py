"""Puts the page together: its layout and scripts, the chart library, and each run's figures and samples."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any

import yaml

from raylrl.page.concerns import concerns
from raylrl.page.ledger import MAX_BYTES, Chunk, Ledger, read_first
from raylrl.page.series import read_series
from raylrl.storage import Store

HERE = Path(__file__).parent
SCRIPTS = ("dom.js", "charts.js", "samples.js", "main.js")
LIBRARY = "plotly/plotly-basic.min.js"  # The plotly package has only the full bundle, which is slow to start.


class ShownRun:
    def __init__(self, name: str, stores: Sequence[Store], max_bytes: int = MAX_BYTES) -> None:
        self._name, self._stores, self._ledger = name, stores, Ledger(stores, max_bytes)

    def facts_and_chunks(self) -> tuple[dict[str, Any], list[Chunk]]:
        has_metrics = any(it.has("metrics.jsonl") for it in self._stores)
        series = read_series(read_first(self._stores, "metrics.jsonl") if has_metrics else b"")
        settings = yaml.safe_load(read_first(self._stores, "config.yaml"))
        chunks = self._ledger.chunks()
        facts = {
            "name": self._name,
            "settings": settings,
            "series": series,
            "concerns": list(concerns(series["rl"])),
            "chunks": [{"kind": it.kind, "step": it.step, "replies": it.replies} for it in chunks],
            "stride": self._ledger.stride,
        }
        return facts, chunks


def document(runs: Sequence[ShownRun]) -> bytes:
    shown, ledgers = zip(*(it.facts_and_chunks() for it in runs), strict=True)
    facts = {"written": time.strftime("%Y-%m-%d %H:%M:%S %Z"), "runs": shown}
    page = Template(_own("page.html")).substitute(
        style=_own("page.css"),
        facts=json.dumps(facts, default=str).replace("<", "\\u003c"),  # No text can end the element that holds it.
        library=_own(LIBRARY),
        script="\n".join(map(_own, SCRIPTS)),
        chunks="\n".join(_elements(ledgers)),
    )
    return page.encode()


def _elements(ledgers: Sequence[list[Chunk]]) -> Iterator[str]:
    """They end the page, with those that it shows first in front, so it is drawn while the others are still read."""
    for number, chunks in enumerate(ledgers):
        for it in sorted(chunks, key=lambda it: (it.kind == "train", -it.step)):
            yield f'<template id="{number}-{it.kind}-{it.step}">{it.content}</template>'


def _own(name: str) -> str:
    return (HERE / name).read_text("utf-8")
