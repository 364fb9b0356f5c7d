"""Prints to the terminal. Standard output holds only a command's results, and all other text goes to standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

ELLIPSIS = "..."

# Each active `only_results` has put here the stream that it replaced. The first is the real standard output.
_replaced_outputs: list[TextIO] = []
_recorded_lines: ContextVar[list[str] | None] = ContextVar("recorded_lines", default=None)


def say(text: str) -> None:
    """Prints a message for the user on standard error."""
    print(text, file=sys.stderr, flush=True)
    lines = _recorded_lines.get()
    if lines is not None:
        lines.append(text)


@contextmanager
def recorded() -> Iterator[list[str]]:
    """Yields a list that collects every text that this thread passes to `say` within the context."""
    lines: list[str] = []
    reset_token = _recorded_lines.set(lines)
    try:
        yield lines
    finally:
        _recorded_lines.reset(reset_token)


def printable(line: str) -> str:
    """Returns the line with its control characters escaped, so that a model's text cannot command the terminal."""
    pieces = []
    for character in line:
        if character.isprintable() or character == "\t":
            pieces.append(character)
        else:
            pieces.append(character.encode("unicode_escape").decode())
    return "".join(pieces)


def one_line(text: str, limit: int = 100) -> str:
    """Returns the text cut to `limit` characters, and then with its line breaks and control characters escaped."""
    if len(text) > limit:
        text = text[: limit - len(ELLIPSIS)] + ELLIPSIS
    return printable(text)


def print_results(lines: Iterable[str]) -> None:
    """Prints a command's results on the real standard output, even within `only_results`."""
    output = _replaced_outputs[0] if _replaced_outputs else sys.stdout
    output.writelines(line.removesuffix("\n") + "\n" for line in lines)
    output.flush()


@contextmanager
def only_results() -> Iterator[None]:
    """Sends all that is printed within the context to standard error, except for what `print_results` prints.

    Ray prints its nodes' warnings to standard output, from a thread, and a task's code may print too.
    """
    _replaced_outputs.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _replaced_outputs.pop()
