"""What a run is using, seen from outside. The kernel limits each process and file, and this their sums."""

import contextlib
from pathlib import Path

import psutil

from raylrl.records import Status
from raylrl.sandbox import figures
from raylrl.sandbox.protocol import MB, Program

MAX_FILES, MAX_FOLDERS = 256, 64


class ResourceMonitor:
    def __init__(self, order: Program, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._inherited_bytes = psutil.Process().memory_info().rss
        self._staged_folders = self._folders()

    def has_room_for_a_process(self) -> bool:
        """A thread counts as one too."""
        count = 0
        for process in family():
            with contextlib.suppress(psutil.Error):
                count += process.num_threads()
        return count <= self._order.processes

    def has_room_for_a_folder(self) -> bool:
        try:
            return self._folders() - self._staged_folders < MAX_FOLDERS
        except OSError:
            return False

    def files_overrun(self) -> Status | None:
        sizes, staged = [], self._order.files
        try:
            for path in self._folder.rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(path.lstat().st_size)
        except (FileNotFoundError, NotADirectoryError):  # A folder went away under us. The next check will tell.
            return None
        except OSError:  # Nested beyond the longest path.
            return "file_size"
        written = sum(sizes) - sum(map(len, staged.values()))
        return "file_size" if len(sizes) - len(staged) > MAX_FILES or written > self._order.files_mb * MB else None

    def processes_overrun(self, processes: list[psutil.Process]) -> Status | None:
        order, memory, written = self._order, 0, 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                memory += (
                    process.memory_full_info().pss if psutil.LINUX and processes[1:] else process.memory_info().rss
                )
                written += process.io_counters().write_chars if psutil.LINUX else 0
        if len(processes) - 1 > order.processes:
            return "processes"
        if memory > self._inherited_bytes + order.memory_mb * MB:
            return "memory"
        # A deleted file that is still open takes room, and is in no folder.
        return "file_size" if written > order.files_mb * MB + order.output_kb * 1024 + figures.MAX_BYTES else None

    def _folders(self) -> int:
        return sum(path.is_dir() for path in self._folder.rglob("*"))


def family() -> list[psutil.Process]:
    """The run's processes. Orphans are among them, as the supervisor adopts those."""
    return psutil.Process().children(recursive=True)
