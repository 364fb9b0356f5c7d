"""What passes between the service, a supervisor and its program. This imports nothing that is slow to load."""

import struct
from dataclasses import dataclass

from raylrl.records import Execution

MB = 2**20
OUT_OF_MEMORY_EXIT = 121
MAX_FIGURES = 4
MAX_FIGURE_PIXELS = 1000  # On each side.
# Width and height. Two RGBA images follow: the figure, and only the data that is drawn in it.
FIGURE_HEADER = struct.Struct("<HH")


@dataclass(frozen=True)
class Order:
    """One run. The fields after `files` are the `sandbox.*` settings of the same names."""

    code: str
    files: dict[str, bytes]
    timeout_s: float
    memory_mb: int
    output_kb: int
    files_mb: float
    processes: int
    unconfined: bool


Answer = Execution | str  # Text says why the program could not be run.
