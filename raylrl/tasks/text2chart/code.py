"""The program in a reply. Nothing inside the program is ever rewritten."""

import re

IMPORTS = ("import matplotlib.pyplot as plt", "import pandas as pd", "import numpy as np")
SHOW = "plt.show()"
# Upstream's models were taught to fence code with typographic quotes.
FENCE = re.compile(r"^[ \t]*(?:`{3,}|[“”]{3})[ \t]*(?P<language>[\w+]*)[ \t]*$", re.MULTILINE)
CLOSING_AT_END = re.compile(r"(?:`{3,}|[“”]{3})\s*\Z")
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
    return f"\n{rest}\n```" if FENCE.search(prefill) else f"\n```python\n{rest}\n```"


def _fenced(prefill: str, text: str) -> str:
    fences = list(FENCE.finditer(text))
    # A reply may open a fence of its own, even inside the prefill's.
    opens_own = bool(fences) and (fences[0]["language"] or (fences[1:] and not text[: fences[0].start()].strip()))
    if not opens_own:
        text = prefill + text if text.startswith("\n") or not prefill else f"{prefill}\n{text}"
        fences = list(FENCE.finditer(text))
    if not fences:
        return text
    return CLOSING_AT_END.sub("", text[fences[0].end() : fences[1].start() if fences[1:] else None])
