"""Tells the answer in a reply's text from its reasoning, and a think tag from the mention of one."""

import re

OPENING, CLOSING = "<think>", "</think>"
FENCED = r"^[ \t]*```[^`\n]*\n(?s:.*?)^[ \t]*```[ \t]*$"
QUOTED = r"""`[^`\n]*`|"[^"\n]*"|(?<!\w)[rbf]?'[^'\n]*'(?!\w)"""
# A tag in use stands at the edge of a line or a sentence, or is followed at once by what it opens.
LATE_OPENING = re.compile(
    rf"{FENCED}|{QUOTED}|(?P<tag>(?:^|(?<=[.!?]))[ \t]*{OPENING}|{OPENING}(?=[\w\\\r\n]))", re.MULTILINE
)
LONE_CLOSING = re.compile(
    rf"{FENCED}|{QUOTED}|(?P<tag>(?:^[ \t]*|(?<=[.!?}}])){CLOSING}|{CLOSING}(?=[\w\\]|[ \t\r]*$))", re.MULTILINE
)


def answer_in(text: str, starts_in_reasoning: bool | None) -> str:
    """Reasoning ends at its first closing tag, or else with the text.

    If it is unknown whether the prompt opened the reasoning, a closing tag with no opening one shows that it did.
    """
    if starts_in_reasoning:
        text = _after_reasoning(text, 0)
    elif starts_in_reasoning is None and (closed := _tag_end(LONE_CLOSING, text)):
        opened = _tag_end(LATE_OPENING, text)
        if not opened or opened > closed:
            text = text[closed:].lstrip("\r\n")
    parts = []
    while opened := _tag_end(LATE_OPENING, text):
        before = text[: opened - len(OPENING)]
        if before.strip():
            parts.append(before)
        text = _after_reasoning(text, opened)
    return "".join([*parts, text])


def _after_reasoning(text: str, start: int) -> str:
    return text[start:].partition(CLOSING)[2].lstrip("\r\n")


def _tag_end(pattern: re.Pattern[str], text: str) -> int | None:
    """Where the first tag ends that stands outside code and quotes."""
    if "think>" in text:
        for match in pattern.finditer(text):
            if match["tag"]:
                return match.end()
    return None
