"""Does the page of a run with 100,000 samples open within 3 s? scripts/loopback python -m benchmarks.page

It has opened once its first chart and its first samples are drawn. It has loaded once the whole file is read.
The search is for a text that no sample has.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from raylrl.filesystem import Store
from raylrl.report.page.document import RunView, document
from tests.support.page import chromium, opened, settled, wordy_run


def timed(browser, file):
    started = time.monotonic()
    with opened(browser, file) as page:
        page.wait_for_selector("#learning .scatterlayer .trace", state="attached")
        shown = time.monotonic()
        page.wait_for_load_state()
        loaded = time.monotonic()
        assert page.inner_text("#found") == "From 100,000 replies, the latest first."
        page.fill("#filters [name=text]", "quixotic")
        assert "No reply" in settled(page).inner_text("#groups")
        return shown - started, loaded - started, time.monotonic() - loaded


with tempfile.TemporaryDirectory() as folder:
    run, file = RunView("wordy", [Store(wordy_run(Path(folder), steps=500, groups=40).path)]), Path(folder, "a.html")
    writing_s = []
    for _ in range(2):
        began = time.monotonic()
        file.write_bytes(document([run]))
        writing_s.append(round(time.monotonic() - began, 1))
    with chromium() as it:
        opening_s, loading_s, search_s = zip(*(timed(it, file) for _ in range(3)), strict=True)
    figures = {"open_s": [round(it, 2) for it in opening_s], "load_s": round(median(loading_s), 1)}
    figures["search_s"] = round(median(search_s), 1)
    print(json.dumps({"page_mb": round(file.stat().st_size / 1e6), "write_and_rewrite_s": writing_s, **figures}))
sys.exit(median(opening_s) > 3)
