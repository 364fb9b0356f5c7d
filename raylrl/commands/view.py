"""`raylrl view RUN_DIR ...`: opens a run's page, or one that compares several runs."""

import os
import sys
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from raylrl.console import print_results
from raylrl.errors import UsageError
from raylrl.filesystem import Store, absolute, is_url, last_name, storage_errors, write_whole
from raylrl.models.files import cache_folder
from raylrl.records import digest
from raylrl.report.page.document import RunView, document
from raylrl.report.page.samples import MAX_BYTES
from raylrl.store.folder import PAGE, stored_settings


def main(words: Sequence[str]) -> None:
    """Prints the page's path."""
    outputs = [it.removeprefix("output=") for it in words if it.startswith("output=")]
    places = [absolute(it.removesuffix(PAGE) or ".") for it in words if not it.startswith("output=")]
    if not places:
        raise UsageError("Name a run: raylrl view RUN_DIR. Several are compared.")
    if stranger := next((it for it in places if "batch" not in stored_settings(it)), None):
        raise UsageError(f"{stranger} holds no run: it has no run.json and config.yaml that can be read.")
    if outputs and (is_url(outputs[-1]) or not outputs[-1].endswith(".html")):
        raise UsageError(f"output={outputs[-1]} must be a file on this machine whose name ends in .html.")
    names = list(map(last_name, places))
    names = names if len(set(names)) == len(names) else places
    runs = [RunView(name, [Store(it)], MAX_BYTES // len(places)) for name, it in zip(names, places, strict=True)]
    file = Path(absolute(outputs[-1])) if outputs else _usual_file(places)
    with storage_errors("write to", file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, document(runs))
    print_results([str(file)])
    if not outputs and _has_screen():
        webbrowser.open(file.as_uri())


def _usual_file(places: list[str]) -> Path:
    if len(places) == 1 and os.access(places[0], os.W_OK):
        return Path(places[0], PAGE)
    return cache_folder("pages") / f"{digest(places)[:12]}.html"


def _has_screen() -> bool:
    """Or Python would start a text browser, which runs no scripts."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
