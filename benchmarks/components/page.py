"""Times the report page of a run with 100,000 samples in Chromium. Exits with status 1 unless it opens within 3 s.

    scripts/loopback python -m benchmarks.page

The page has *opened* once its first chart and its first samples are drawn. It has *loaded* once the whole file is read.
The search is for a text that no sample has, so it goes through all of them.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from raylrl.filesystem import Store
from raylrl.report.page.document import RunView, render_page
from tests.support.page import chromium, opened, settled, wordy_run

MAX_OPEN_S = 3
VISITS = 3


class Visit(NamedTuple):
    open_s: float
    load_s: float
    search_s: float


def time_writing(run, page_file):
    """Writes the run's page, and returns how many seconds that took."""
    started_at = time.monotonic()
    page_file.write_bytes(render_page([run]))
    return round(time.monotonic() - started_at, 1)


def time_visit(browser, page_file):
    """Opens the page, searches its samples, and returns the times."""
    started_at = time.monotonic()
    with opened(browser, page_file) as page:
        page.wait_for_selector("#learning .scatterlayer .trace", state="attached")  # A line of the first chart.
        opened_at = time.monotonic()
        page.wait_for_load_state()
        loaded_at = time.monotonic()
        assert "100,000 replies" in page.inner_text("#found")
        page.fill("#filters [name=text]", "quixotic")
        assert "No reply" in settled(page).inner_text("#groups")  # `settled` waits until the search has ended.
        searched_at = time.monotonic()
    return Visit(open_s=opened_at - started_at, load_s=loaded_at - started_at, search_s=searched_at - loaded_at)


def main():
    with tempfile.TemporaryDirectory() as folder:
        run_folder = wordy_run(Path(folder), steps=500, groups=40)  # Each group has five replies of random words.
        run = RunView("wordy", [Store(run_folder.path)])
        page_file = Path(folder, "page.html")
        write_s = time_writing(run, page_file)
        rewrite_s = time_writing(run, page_file)
        with chromium() as browser:
            visits = [time_visit(browser, page_file) for _ in range(VISITS)]
        result = {
            "page_mb": round(page_file.stat().st_size / 1e6),
            "write_and_rewrite_s": [write_s, rewrite_s],
            "open_s": [round(visit.open_s, 2) for visit in visits],
            "load_s": round(median(visit.load_s for visit in visits), 1),
            "search_s": round(median(visit.search_s for visit in visits), 1),
        }
    print(json.dumps(result))
    return 0 if median(visit.open_s for visit in visits) <= MAX_OPEN_S else 1


if __name__ == "__main__":
    sys.exit(main())
