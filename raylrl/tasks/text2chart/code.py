"""Extracts the plotting program from the coder's reply. Nothing inside the program is ever rewritten.

The *coder* is the model that turns a chart's description into a program. Its reply usually continues a prefill: text
that it is made to begin with, which opens a code fence and imports the plotting libraries.
"""

import re

IMPORTS = ("import matplotlib.pyplot as plt", "import pandas as pd", "import numpy as np")
SHOW = "plt.show()"
# Three or more backticks. The Text2Chart paper's own models were taught to fence code with three typographic quotes.
FENCE = "(?:`{3,}|[“”]{3})"
# A line that holds only a fence, and perhaps the name of a language.
OPENING_FENCE = re.compile(rf"^[ \t]*{FENCE}[ \t]*(?P<language>[\w+]*)[ \t]*$", re.MULTILINE)
# A fence at the start or the end of a line. Anywhere else, it is inside a string.
CLOSING_FENCE = re.compile(rf"^[ \t]*{FENCE}|{FENCE}[ \t]*$", re.MULTILINE)
# An indented call is in a loop or a function, where cutting after it would break the program.
UNINDENTED_SHOW = re.compile(r"^plt\.show\(\)", re.MULTILINE)


def extract_program(prefill: str, text: str) -> str:
    """Returns the fenced program in a reply, up to and including `plt.show()`. `text` is what follows the prefill.

    If the program lacks that call or any of `IMPORTS`, they are added.
    """
    program = _fenced_code(prefill, text.replace("\r\n", "\n"))
    show_call = UNINDENTED_SHOW.search(program)
    if show_call:
        program = program[: show_call.end()]
    elif SHOW not in program:
        program = f"{program.rstrip()}\n{SHOW}"
    return _with_imports(program.strip("\n").rstrip())


def reply_after_prefill(prefill: str, program: str) -> str:
    """Returns what a coder would write after `prefill` to give `program`. This is the inverse of `extract_program`."""
    prefilled_imports = set(prefill.split("\n")) & set(IMPORTS)
    remaining_lines = [line for line in program.split("\n") if line.rstrip() not in prefilled_imports]
    code = "\n".join(remaining_lines).strip("\n")
    if OPENING_FENCE.search(prefill):  # The prefill has opened the code block already.
        return f"\n{code}\n```"
    return f"\n```python\n{code}\n```"


def _with_imports(program: str) -> str:
    """Adds any of `IMPORTS` that the program lacks. They go after `__future__` imports, which must come first."""
    lines = program.split("\n")
    insert_at = 0
    for index, line in enumerate(lines):
        if line.startswith("from __future__ "):
            insert_at = index + 1
    present_lines = {line.rstrip() for line in lines}
    missing_imports = [statement for statement in IMPORTS if statement not in present_lines]
    return "\n".join([*lines[:insert_at], *missing_imports, *lines[insert_at:]])


def _fenced_code(prefill: str, text: str) -> str:
    """Returns the code between the reply's first opening fence and the next closing fence. Either may be missing."""
    if _opens_own_fence(text):  # The model has started over, so the prefill is no part of its program.
        reply = text
    elif not prefill or text.startswith("\n"):
        reply = prefill + text
    else:
        reply = f"{prefill}\n{text}"
    opening = OPENING_FENCE.search(reply)
    after_opening = reply[opening.end() :] if opening else reply
    code, *_ = CLOSING_FENCE.split(after_opening)
    return code


def _opens_own_fence(text: str) -> bool:
    """Returns whether the model opened a code block of its own, as it may even within the block of the prefill.

    A first fence that names a language opens a block. A first fence that names none closes the prefill's block, unless
    only prose led up to it and another fence follows.
    """
    first_fence = OPENING_FENCE.search(text)
    if not first_fence:
        return False
    text_before = text[: first_fence.start()]
    if CLOSING_FENCE.search(text_before):
        return False
    if first_fence["language"]:
        return True
    lead_in = text_before.strip()
    # Prose ends as a sentence does, as in "Here is the code:". A parenthesis suggests code, as in "for x in f(y):".
    is_prose = not lead_in or (lead_in.endswith((":", ".")) and "(" not in lead_in)
    is_closed_later = CLOSING_FENCE.search(text, first_fence.end()) is not None
    return is_prose and is_closed_later
