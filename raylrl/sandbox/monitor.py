"""Measures what a sandboxed program is using. This runs in the program's supervisor, the process that forked it.

The kernel limits each single process and file. The checks here limit their sums. When a limit is exceeded, a check
returns the `ExecutionStatus` with which the program is to be ended, such as "memory".
"""

import contextlib
from pathlib import Path

import psutil

from raylrl.records import ExecutionStatus
from raylrl.sandbox import figures
from raylrl.sandbox.protocol import BYTES_PER_MB, Program

MAX_FILES = 256
MAX_FOLDERS = 64


class ResourceMonitor:
    """Checks one program against its limits.

    Create the monitor once the program's input files are in `folder`, and before the program starts. Those files,
    and the memory that the program inherits from its supervisor, do not count against the limits.
    """

    def __init__(self, program: Program, folder: Path) -> None:
        self._program = program
        self._folder = folder
        self._inherited_bytes = psutil.Process().memory_info().rss
        self._input_folder_count = self._count_folders()
        self._input_sizes = self._entry_sizes()

    def has_room_for_a_process(self) -> bool:
        """Returns whether the program may start another process. A thread counts as a process."""
        thread_count = 0
        for process in program_processes():
            with contextlib.suppress(psutil.Error):
                thread_count += process.num_threads()
        # The limit leaves out the program's first thread, so there is room even when the count equals it.
        return thread_count <= self._program.max_extra_processes

    def has_room_for_a_folder(self) -> bool:
        """Returns whether the program may make another folder."""
        try:
            return self._count_folders() - self._input_folder_count < MAX_FOLDERS
        except OSError:
            return False

    def files_overrun(self) -> ExecutionStatus | None:
        """Returns "file_size" if the program has added too many entries or bytes to its folder, and else None."""
        try:
            sizes = self._entry_sizes()
        except (FileNotFoundError, NotADirectoryError):  # A folder went away meanwhile. The next check will tell.
            return None
        except OSError:  # The folders are nested beyond the longest path that the system allows.
            return "file_size"

        added_entries = len(sizes) - len(self._input_sizes)
        added_bytes = sum(sizes) - sum(self._input_sizes)
        if added_entries > MAX_FILES or added_bytes > self._program.max_written_mb * BYTES_PER_MB:
            return "file_size"
        return None

    def processes_overrun(self, processes: list[psutil.Process]) -> ExecutionStatus | None:
        """Returns the status for the limit that the program's `processes` overrun together, or None."""
        program = self._program
        memory_bytes = 0
        written_bytes = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if psutil.LINUX and len(processes) > 1:
                    # Forks share pages, which RSS counts once for each process. PSS (the proportional set size)
                    # divides a shared page among its processes, but takes longer to read.
                    memory_bytes += process.memory_full_info().pss
                else:
                    memory_bytes += process.memory_info().rss
                if psutil.LINUX:
                    written_bytes += process.io_counters().write_chars

        extra_process_count = len(processes) - 1  # The limit does not count the program's first process.
        if extra_process_count > program.max_extra_processes:
            return "processes"
        if memory_bytes > self._inherited_bytes + program.max_memory_mb * BYTES_PER_MB:
            return "memory"
        # A deleted file that is still open takes room, and is in no folder. So all bytes written are limited too.
        # The kernel's count cannot tell files from pipes. So there is an allowance for the pipes that carry printed
        # output and the pixels of Matplotlib figures to the supervisor. The program's own pipes get no allowance.
        pipe_allowance_bytes = program.max_output_bytes + figures.MAX_PIXEL_STREAM_BYTES
        if written_bytes > program.max_written_mb * BYTES_PER_MB + pipe_allowance_bytes:
            return "file_size"
        return None

    def _entry_sizes(self) -> list[int]:
        """Returns the size in bytes of each file and subfolder in the program's folder, at any depth."""
        sizes = []
        for path in self._folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(path.lstat().st_size)
        return sizes

    def _count_folders(self) -> int:
        return sum(path.is_dir() for path in self._folder.rglob("*"))


def program_processes() -> list[psutil.Process]:
    """Returns all of the program's processes, which are the supervisor's descendants, as it adopts any orphans."""
    return psutil.Process().children(recursive=True)
