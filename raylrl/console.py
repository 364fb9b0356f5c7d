"""Standard output holds a command's results and nothing else. All other text goes to standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

_real_outputs: list[TextIO] = []
_recording: ContextVar[list[str] | None] = ContextVar("recording", default=None)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
    if (lines := _recording.get()) is not None:
        lines.append(text)


@contextmanager
def recorded() -> Iterator[list[str]]:
    """All that this thread says meanwhile."""
    token = _recording.set(lines := list[str]())
    try:
        yield lines
    finally:
        _recording.reset(token)


def printable(line: str) -> str:
    """With its control characters spelled out, so that a model's text cannot command the terminal."""
    return "".join(it if it.isprintable() or it == "\t" else it.encode("unicode_escape").decode() for it in line)


def one_line(text: str, limit: int = 100) -> str:
    return printable(text if len(text) <= limit else f"{text[: limit - 3]}...")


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
