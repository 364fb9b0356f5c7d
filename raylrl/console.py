"""Prints to the terminal. Standard output holds only a command's results, and all other text goes to standard error."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

ELLIPSIS = "..."

# A stack of what `sys.stdout` was before each open `stdout_reserved_for_results` context.
# Such contexts can be nested, so only the first entry is the real standard output.
_saved_stdouts: list[TextIO] = []
# Within `recording_messages`, this holds the list to which `say` appends its messages. Elsewhere it holds None.
_recorded_messages: ContextVar[list[str] | None] = ContextVar("recorded_messages", default=None)


def say(text: str) -> None:
    """Prints a message for the user on standard error. Within `recording_messages`, also records the message."""
    print(text, file=sys.stderr, flush=True)
    messages = _recorded_messages.get()
    if messages is not None:
        messages.append(text)


@contextmanager
def recording_messages() -> Iterator[list[str]]:
    """Yields a list that collects every message that this thread passes to `say` within the context.

    The messages are still printed. Recording lets a cache store them with its result, to print them again on a hit.
    """
    messages: list[str] = []
    reset_token = _recorded_messages.set(messages)
    try:
        yield messages
    finally:
        _recorded_messages.reset(reset_token)


def escape_control_characters(line: str) -> str:
    """Returns the line with its control characters escaped, except for tabs.

    A model's text could otherwise contain escape sequences that move the cursor or clear the terminal.
    """
    pieces = []
    for character in line:
        if character.isprintable() or character == "\t":
            pieces.append(character)
        else:
            pieces.append(character.encode("unicode_escape").decode())
    return "".join(pieces)


def one_line_preview(text: str, limit: int = 100) -> str:
    """Returns a one-line preview of the text, with its line breaks and control characters escaped.

    The text is cut to `limit` characters before it is escaped, so the preview can be somewhat longer than `limit`.
    """
    if len(text) > limit:
        text = text[: limit - len(ELLIPSIS)] + ELLIPSIS
    return escape_control_characters(text)


def print_results(lines: Iterable[str]) -> None:
    """Prints a command's results on the real standard output, even within `stdout_reserved_for_results`."""
    output = _saved_stdouts[0] if _saved_stdouts else sys.stdout
    output.writelines(line.removesuffix("\n") + "\n" for line in lines)
    output.flush()


@contextmanager
def stdout_reserved_for_results() -> Iterator[None]:
    """Sends all that is printed within the context to standard error, except for what `print_results` prints.

    This keeps standard output fit to be piped into another program. Otherwise it would also get the warnings that Ray
    forwards from its nodes, and whatever a task's code prints.
    """
    _saved_stdouts.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _saved_stdouts.pop()
