"""Checks that a message names certain facts, such as a setting, a value or a file, however its sentence is worded."""

import re


def naming(*facts):
    """Returns a regular expression for a line that names all the facts, in this order.

    A fact is literal text, and does not match part of a longer word or number: "2" is not found in "24" or "0.2".
    """
    patterns = []
    for fact in facts:
        pattern = re.escape(fact)
        if fact[0].isalnum():
            pattern = r"(?<!\w)(?<!\d\.)" + pattern
        if fact[-1].isalnum():
            pattern += r"(?!\w|\.\d)"
        patterns.append(pattern)
    return ".*".join(patterns)


def lines_naming(text, *facts):
    """Returns the lines of the text that name all the facts, in this order."""
    return [line for line in text.splitlines() if re.search(naming(*facts), line)]
