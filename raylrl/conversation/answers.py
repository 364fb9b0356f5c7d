"""Extracts the answer from a reply's text, by removing the reasoning between <think> and </think>.

A reply may also just mention those tags, as when it explains them or has them in code. A tag counts as *used* only if
it is outside code fences and quotes, and stands at the edge of a line or a sentence or is followed at once by text.
So the tag is used in "<think>Let me see", and only mentioned in "I write <think> before I reason".
"""

import re

OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"

# This matches a whole Markdown code block, from its opening ``` line to its closing one.
CODE_FENCE = r"^[ \t]*```[^`\n]*\n(?s:.*?)^[ \t]*```[ \t]*$"
# This matches inline code, or a string in double or single quotes, on one line. An apostrophe inside a word
# does not count as a quote, except after a Python string's prefix, as in f'...'.
QUOTED_TEXT = r"""`[^`\n]*`|"[^"\n]*"|(?<!\w)[rbf]?'[^'\n]*'(?!\w)"""

# The four positions in which a tag counts as used. A backslash counts as text, and "}" as the end of a sentence, which
# covers LaTeX such as \boxed{4}.
OPENING_AFTER_LINE_OR_SENTENCE = rf"(?:^|(?<=[.!?]))[ \t]*{OPENING_TAG}"
OPENING_BEFORE_TEXT_OR_LINE_BREAK = rf"{OPENING_TAG}(?=[\w\\\r\n])"
CLOSING_AFTER_LINE_OR_SENTENCE = rf"(?:^[ \t]*|(?<=[.!?}}])){CLOSING_TAG}"
CLOSING_BEFORE_TEXT_OR_LINE_END = rf"{CLOSING_TAG}(?=[\w\\]|[ \t\r]*$)"

# These patterns match fences and quotes too, so that a search skips over them. Only a used tag fills the group `tag`.
USED_OPENING_TAG = re.compile(
    rf"{CODE_FENCE}|{QUOTED_TEXT}|(?P<tag>{OPENING_AFTER_LINE_OR_SENTENCE}|{OPENING_BEFORE_TEXT_OR_LINE_BREAK})",
    re.MULTILINE,
)
USED_CLOSING_TAG = re.compile(
    rf"{CODE_FENCE}|{QUOTED_TEXT}|(?P<tag>{CLOSING_AFTER_LINE_OR_SENTENCE}|{CLOSING_BEFORE_TEXT_OR_LINE_END})",
    re.MULTILINE,
)


def answer_in(text: str, starts_in_reasoning: bool | None) -> str:
    """Returns `text` without its reasoning, by the rule of `split_reasoning`."""
    _, answer = split_reasoning(text, starts_in_reasoning)
    return answer


def split_reasoning(text: str, starts_in_reasoning: bool | None) -> tuple[list[str], str]:
    """Returns each block of reasoning in `text`, without its tags, and the answer, which is all the rest.

    A block ends at its first closing tag, or else at the end of the text. `starts_in_reasoning` says whether the prompt
    ended with an opening tag, so that `text` begins inside a block. None means that this is unknown. The text is then
    taken to begin inside a block if it has a closing tag with no opening tag before it.
    """
    reasonings = []
    if starts_in_reasoning:
        reasoning, text = _split_at_closing_tag(text)
        reasonings.append(reasoning)
    elif starts_in_reasoning is None:
        closing_tag_end = _end_of_unopened_closing_tag(text)
        if closing_tag_end is not None:
            reasonings.append(text[: closing_tag_end - len(CLOSING_TAG)])
            text = text[closing_tag_end:].lstrip("\r\n")

    answer_parts = []
    reasoning_start = _end_of_first_tag(USED_OPENING_TAG, text)
    while reasoning_start is not None:
        text_before_tag = text[: reasoning_start - len(OPENING_TAG)]
        if text_before_tag.strip():
            answer_parts.append(text_before_tag)
        reasoning, text = _split_at_closing_tag(text[reasoning_start:])
        reasonings.append(reasoning)
        reasoning_start = _end_of_first_tag(USED_OPENING_TAG, text)
    answer_parts.append(text)
    return reasonings, "".join(answer_parts)


def _end_of_unopened_closing_tag(text: str) -> int | None:
    """Returns the index just after the first closing tag if no opening tag precedes that tag, and otherwise None."""
    closing_tag_end = _end_of_first_tag(USED_CLOSING_TAG, text)
    if closing_tag_end is None:
        return None
    opening_tag_end = _end_of_first_tag(USED_OPENING_TAG, text)
    if opening_tag_end is None or opening_tag_end > closing_tag_end:
        return closing_tag_end
    return None


def _split_at_closing_tag(text: str) -> tuple[str, str]:
    """Returns the text before the first closing tag and the text after it. Without a tag, the second is empty."""
    text_before_tag, _, text_after_tag = text.partition(CLOSING_TAG)
    return text_before_tag, text_after_tag.lstrip("\r\n")


def _end_of_first_tag(pattern: re.Pattern[str], text: str) -> int | None:
    """Returns the index just after the first used tag that `pattern` finds, or None if it finds none."""
    if "think>" not in text:  # Most replies have no tag, and this test is far quicker than the pattern.
        return None
    for match in pattern.finditer(text):
        if match["tag"]:
            return match.end()
    return None
