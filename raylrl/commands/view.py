"""`raylrl view RUN_DIR ...`: writes a page of a run's curves and samples, and opens it in a browser.

Several runs are compared on one page. With `output=FILE.html`, the page goes to that file and no browser is opened.
*Words* are the command line's arguments.
"""

import os
import sys
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from raylrl.console import print_results
from raylrl.errors import UsageError
from raylrl.filesystem import Store, absolute_place, as_storage_errors, base_name, is_url, write_atomically
from raylrl.models.files import cache_folder
from raylrl.records import digest
from raylrl.report.page.document import RunView, render_page
from raylrl.report.page.samples import MAX_SAMPLE_BYTES
from raylrl.store.folder import REPORT_FILE, stored_settings

OUTPUT_PREFIX = "output="
FILE_NAME_DIGITS = 12


def main(words: Sequence[str]) -> None:
    """Writes the page of the runs that `words` name, and prints its path."""
    run_folders, output = _parse_words(words)
    _check_arguments(run_folders, output)

    sample_bytes_per_run = MAX_SAMPLE_BYTES // len(run_folders)  # The runs share the page's limit on embedded samples.
    runs = []
    for label, folder in zip(_labels(run_folders), run_folders, strict=True):
        # A `RunView` takes a list of copies of the run's folder, and here there is only one.
        runs.append(RunView(label, [Store(folder)], sample_bytes_per_run))

    file = Path(absolute_place(output)) if output else _default_file(run_folders)
    with as_storage_errors("write to", file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, render_page(runs))
    print_results([str(file)])
    if not output and _has_screen():
        webbrowser.open(file.as_uri())


def _parse_words(words: Sequence[str]) -> tuple[list[str], str | None]:
    """Returns the runs' folders, and the value of the last `output=` word if there is one."""
    run_folders = []
    output = None
    for word in words:
        if word.startswith(OUTPUT_PREFIX):
            output = word.removeprefix(OUTPUT_PREFIX)
        else:
            folder = word.removesuffix(REPORT_FILE) or "."  # RUN_DIR/report.html stands for RUN_DIR.
            run_folders.append(absolute_place(folder))
    return run_folders, output


def _check_arguments(run_folders: list[str], output: str | None) -> None:
    if not run_folders:
        raise UsageError("Name a run: raylrl view RUN_DIR. Several are compared.")
    for folder in run_folders:
        if "batch" not in stored_settings(folder):  # Every run's settings have this section.
            raise UsageError(f"{folder} holds no run: it has no run.json and config.yaml that can be read.")
    if output is not None and (is_url(output) or not output.endswith(".html")):
        raise UsageError(f"output={output} must be a file on this machine whose name ends in .html.")


def _labels(run_folders: list[str]) -> list[str]:
    """Returns what the page calls each run: its folder's name, or its whole path if any two names are the same."""
    names = [base_name(folder) for folder in run_folders]
    are_distinct = len(set(names)) == len(names)
    return names if are_distinct else run_folders


def _default_file(run_folders: list[str]) -> Path:
    """Returns the run's own page if there is one run and its folder can be written, or else a file in the cache."""
    if len(run_folders) == 1 and os.access(run_folders[0], os.W_OK):
        return Path(run_folders[0], REPORT_FILE)
    return cache_folder("pages") / f"{digest(run_folders)[:FILE_NAME_DIGITS]}.html"


def _has_screen() -> bool:
    """Returns whether a graphical browser can open. A text browser could not run the page's scripts."""
    has_display_or_browser = any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    return sys.platform != "linux" or has_display_or_browser
