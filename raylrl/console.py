"""Standard output holds a command's results and nothing else. All other text goes to standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

_real_outputs: list[TextIO] = []


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_results(lines: Iterable[str]) -> None:
    output = _real_outputs[0] if _real_outputs else sys.stdout
    output.writelines(it.removesuffix("\n") + "\n" for it in lines)
    output.flush()


@contextmanager
def only_results() -> Iterator[None]:
    """Ray prints its nodes' warnings to standard output, from a thread, and a task's code may print too."""
    _real_outputs.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _real_outputs.pop()
