"""What passes between the sandbox's processes.

A program is code that a model wrote. The sandbox's service, in a Ray actor, sends each program to a supervisor: a
process that runs the program in a further process, watches its limits, and sends the result back.
"""

from dataclasses import dataclass

from raylrl.records import Execution

# The modules that the extra raylrl[sandbox] installs. Programs may import them, and the sandbox itself uses
# Matplotlib to collect the charts that a program draws.
SANDBOX_MODULES = ("matplotlib", "scipy")
BYTES_PER_MB = 2**20
OUT_OF_MEMORY_EXIT_CODE = 121  # The exit status with which a program's process reports an uncaught MemoryError.


@dataclass(frozen=True)
class Program:
    """A program to run, with its limits, which come from the `sandbox.*` settings."""

    code: str
    input_files: dict[str, bytes]
    """The content of each file to put in the program's folder before it starts, by relative path."""
    timeout_s: float
    max_memory_mb: int
    max_output_kb: int
    max_written_mb: float
    """The most that the program may write to files."""
    max_extra_processes: int
    """How many processes and threads the program may have beyond its first."""

    @property
    def max_output_bytes(self) -> int:
        """The most that the program may print, to standard output and standard error together."""
        return self.max_output_kb * 1024


# What a supervisor sends back: how the program ended, or a text that says why it could not be run.
ExecutionOrErrorText = Execution | str
