"""Checks a reply's final answer with the math-verify library.

That library sets alarms and can run for a very long time, so the task runs `is_correct` on the main thread of another
process, which is killed if it overruns.
"""

import re

BOX = "\\boxed"
# The data set marks its answers as in "#### 42". A Markdown heading has words after the same mark, and does not match.
HASH_MARKED_NUMBER = re.compile(r"####\s*+(\$?-?[0-9][0-9,./]*+) *+$", re.MULTILINE)


def has_marked_answer(reply: str) -> bool:
    """Returns whether the reply marks a final answer, with \\boxed{...} or with "####"."""
    return BOX in reply or bool(HASH_MARKED_NUMBER.search(reply))


def is_correct(reply: str, answer: str) -> bool:
    """Returns whether the reply's final answer equals `answer`.

    A box counts first, and then the last number after "####". With neither, math-verify looks for the answer itself.
    """
    from math_verify import parse, verify  # Only the extra "gsm8k" installs it.

    marked_numbers = HASH_MARKED_NUMBER.findall(reply)
    text_with_answer = reply
    if BOX not in reply and marked_numbers:
        text_with_answer = marked_numbers[-1]
    expected = parse(BOX + "{" + answer + "}")
    return bool(verify(expected, parse(text_with_answer)))
