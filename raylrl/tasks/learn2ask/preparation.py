"""Cuts a logged consultation into training rows, and finds what the patient disclosed after each cut.

In a consultation, the patient has the role "user", and the doctor has the role "assistant".

A reply's `answer` is its text without any reasoning.
"""

import ast
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from raylrl import Context, Message, ModelFailure, quoted, without_reasoning
from raylrl.tasks.learn2ask.settings import Extraction

WANTED_FIELDS = ("symptom", "symptom nature", "symptom location", "symptom severity", "symptom trigger")
TOKEN_COUNT = re.compile(r"[0-9]+ tokens")


class Cut(NamedTuple):
    """A consultation, divided at a point where the doctor must either ask or stop."""

    context: list[Message]
    """The messages before the cut, which the policy sees."""
    remaining: list[Message]
    """The messages after the cut, which give the row's labels."""


def cuts_after_patient_turns(messages: Sequence[Message]) -> list[Cut]:
    """Returns a cut after each run of consecutive messages from the patient."""
    all_cuts = []
    for end, message in enumerate(messages, start=1):
        patient_goes_on = end < len(messages) and messages[end]["role"] == "user"
        if message["role"] == "user" and not patient_goes_on:
            all_cuts.append(Cut(context=list(messages[:end]), remaining=list(messages[end:])))
    return all_cuts


def patient_messages(remaining: Sequence[Message]) -> list[str]:
    """Returns the patient's remaining messages, each on one line. They serve as the facts if there is no judge."""
    answers = []
    for message in remaining:
        if message["role"] == "user" and message["content"].strip():
            answers.append(" ".join(message["content"].split()))
    return answers


async def extract_facts(
    remaining: Sequence[Message], prompt: str, settings: Extraction, ctx: Context
) -> list[str] | None:
    """Returns the facts that the judge model finds in the rest of a consultation, such as ["symptom: cough"].

    Returns None if the judge failed, which is not the same as finding no fact.
    """
    escaped_transcript = quoted(remaining)  # "role: content" lines, in which no text can pass for another turn.
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": escaped_transcript}]
    sampling_changes = settings.sampling.non_null_fields()
    for _ in range(settings.attempts):
        try:
            (reply,) = await ctx.model("judge").sample(messages, **sampling_changes)
        except ModelFailure as error:  # The client has retried already.
            cause = TOKEN_COUNT.sub("N tokens", str(error))  # Failures that differ only in a length share a counter.
            ctx.count(f"failed because {cause}")
            return None
        if reply.truncated:
            continue
        facts = parse_items(reply.answer)
        if facts is not None:
            return facts
    ctx.count("failed because the answer is no list")
    return None


def parse_items(answer: str) -> list[str] | None:
    """Returns the "field: value" strings in the answer's JSON or Python list, or None if it has no such list.

    An item is left out if its field is not one of `WANTED_FIELDS`, or if its value is unknown.
    """
    answer = without_reasoning(answer)
    list_text = answer[answer.find("[") : answer.rfind("]") + 1]
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(list_text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [item.strip() for item in items if _is_wanted(item)]
    return None


def _is_wanted(item: str) -> bool:
    field, _, value = item.partition(":")
    has_wanted_field = field.strip().lower() in WANTED_FIELDS
    has_known_value = value.strip().lower() not in ("", "unknown")
    return has_wanted_field and has_known_value
