"""What passes between the service, a supervisor and its program."""

from dataclasses import dataclass

from raylrl.records import Execution

SANDBOX_MODULES = ("matplotlib", "scipy")  # Of raylrl[sandbox]. Programs use them, and every figure is checked.
MB = 2**20
OUT_OF_MEMORY_EXIT = 121


@dataclass(frozen=True)
class Program:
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
