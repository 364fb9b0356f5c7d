"""Puts the page together: its layout and scripts, the chart library, and each run's figures and samples."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import yaml

from raylrl.page.concerns import concerns
from raylrl.page.ledger import MAX_BYTES, Ledger, read_first
from raylrl.page.series import read_series
from raylrl.storage import Store

HERE = Path(__file__).parent
SCRIPTS = ("dom.js", "charts.js", "samples.js", "main.js")


class ShownRun:
    def __init__(self, name: str, stores: Sequence[Store], max_bytes: int = MAX_BYTES) -> None:
        self._name, self._stores, self._ledger = name, stores, Ledger(stores, max_bytes)

    def facts(self) -> dict[str, Any]:
        has_metrics = any(it.has("metrics.jsonl") for it in self._stores)
        series = read_series(read_first(self._stores, "metrics.jsonl") if has_metrics else b"")
        settings = yaml.safe_load(read_first(self._stores, "config.yaml"))
        has_groups = settings["batch"]["group_size"] > 1
        return {
            "name": self._name,
            "settings": settings,
            "series": series,
            "concerns": list(concerns(series["rl"], has_groups=has_groups)),
            "chunks": [it._asdict() for it in self._ledger.chunks()],
            "stride": self._ledger.stride,
        }


def document(runs: Sequence[ShownRun]) -> bytes:
    from plotly.offline import get_plotlyjs

    facts = {"written": time.strftime("%Y-%m-%d %H:%M:%S %Z"), "runs": [it.facts() for it in runs]}
    page = Template(_own("page.html")).substitute(
        style=_own("page.css"),
        facts=json.dumps(facts, default=str).replace("<", "\\u003c"),  # No text can end the element that holds it.
        library=get_plotlyjs(),
        script="\n".join(map(_own, SCRIPTS)),
    )
    return page.encode()


def _own(name: str) -> str:
    return (HERE / name).read_text("utf-8")
