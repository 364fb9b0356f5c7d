"""What passes between the sandbox's service, the supervisor of one program, and that program's process."""

from dataclasses import dataclass

from raylrl.records import Execution

# The modules that the extra raylrl[sandbox] installs. Programs use them, and every program's figures are checked.
SANDBOX_MODULES = ("matplotlib", "scipy")
MB = 2**20
OUT_OF_MEMORY_EXIT = 121  # The exit status with which a program's process reports an uncaught MemoryError.


@dataclass(frozen=True)
class Program:
    """A program to run, with its limits. The fields after `files` are the `sandbox.*` settings of the same names."""

    code: str
    files: dict[str, bytes]
    """The content of each file to put in the program's folder before it starts, by relative path."""
    timeout_s: float
    memory_mb: int
    output_kb: int
    files_mb: float
    processes: int
    unconfined: bool

    @property
    def max_output_bytes(self) -> int:
        """The most that the program may print, to standard output and standard error together."""
        return self.output_kb * 1024


# What a supervisor sends back: how the program ended, or a text that says why it could not be run.
Answer = Execution | str
