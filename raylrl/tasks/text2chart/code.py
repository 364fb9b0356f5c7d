"""The program in a reply. Nothing inside the program is ever rewritten."""

import re

IMPORTS = ("import matplotlib.pyplot as plt", "import pandas as pd", "import numpy as np")
SHOW = "plt.show()"
# Upstream's models were taught to fence code with typographic quotes.
MARK = "(?:`{3,}|[“”]{3})"
OPENING = re.compile(rf"^[ \t]*{MARK}[ \t]*(?P<language>[\w+]*)[ \t]*$", re.MULTILINE)
# At the start or the end of a line. Anywhere else, it is inside a string.
CLOSING = re.compile(rf"^[ \t]*{MARK}|{MARK}[ \t]*$", re.MULTILINE)
# In the first column. An indented one is in a loop or a function, where cutting would break the program.
SHOW_STATEMENT = re.compile(r"^plt\.show\(\)", re.MULTILINE)


def extract_program(prefill: str, text: str) -> str:
    """The fenced program, with the three imports, up to and including `plt.show()`."""
    body = _fenced(prefill, text.replace("\r\n", "\n"))
    if show := SHOW_STATEMENT.search(body):
        body = body[: show.end()]
    elif SHOW not in body:
        body = f"{body.rstrip()}\n{SHOW}"
    lines = body.strip("\n").rstrip().split("\n")
    after_future = max((index + 1 for index, it in enumerate(lines) if it.startswith("from __future__ ")), default=0)
    missing = [it for it in IMPORTS if it not in map(str.rstrip, lines)]
    return "\n".join([*lines[:after_future], *missing, *lines[after_future:]])


def continuation(prefill: str, program: str) -> str:
    """What a coder would write after `prefill` to give `program`."""
    given = set(prefill.split("\n")) & set(IMPORTS)
    rest = "\n".join(line for line in program.split("\n") if line.rstrip() not in given).strip("\n")
    return f"\n{rest}\n```" if OPENING.search(prefill) else f"\n```python\n{rest}\n```"


def _fenced(prefill: str, text: str) -> str:
    if not _opens_own_fence(text):
        text = prefill + text if text.startswith("\n") or not prefill else f"{prefill}\n{text}"
    opening = OPENING.search(text)
    return CLOSING.split(text[opening.end() :] if opening else text)[0]


def _opens_own_fence(text: str) -> bool:
    """Even inside the prefill's. A first fence with no language closes the prefill's, unless prose led up to it."""
    first = OPENING.search(text)
    if not first or CLOSING.search(text[: first.start()]):
        return False
    lead = text[: first.start()].strip()
    is_prose = not lead or (lead.endswith((":", ".")) and "(" not in lead)
    return bool(first["language"] or (is_prose and CLOSING.search(text, first.end())))
