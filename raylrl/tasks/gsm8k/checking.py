"""Compares answers with math-verify. It sets alarms and can spin, so it runs through `ctx.call`."""

import re

# The data set's own way to mark the answer. A Markdown heading has words after the same mark.
MARKED = re.compile(r"####\s*+(\$?-?[0-9][0-9,./]*+) *+$", re.MULTILINE)


def is_marked(reply: str) -> bool:
    return "\\boxed" in reply or bool(MARKED.search(reply))


def is_correct(reply: str, answer: str) -> bool:
    from math_verify import parse, verify

    stated = reply if "\\boxed" in reply else [reply, *MARKED.findall(reply)][-1]
    return bool(verify(parse(f"\\boxed{{{answer}}}"), parse(stated)))
