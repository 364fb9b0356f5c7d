"""Cuts tools' results that do not fit a model's context. Otherwise a right call could end its trajectory."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong

RESULTS_CUT = "results/cut"  # The key in an episode's counts.
NOTE = "\n[{count} characters are cut here, as this was too long.]\n"
START_SHARE = 0.75  # The rest is from the end, where an error or a question often stands.
MOST_CHARACTERS_PER_TOKEN = 16

Encode = Callable[[list[Message]], list[int]]


class Fitted(NamedTuple):
    messages: list[Message]
    ids: list[int]


def cut_to_fit(
    messages: list[Message], encode: Encode, room: int, counts: Counter[str], roles: Collection[str] = ("tool",)
) -> Fitted:
    """If `encode(messages)` has more than `room` ids, cuts the longest of the messages with one of the `roles`.

    They then take half of the room that is left, so that the model can call again. If no cut would make them fit, they
    stay whole, and the caller meets the overflow.
    """

    def with_longest(characters: int) -> Fitted:
        shortened = []
        for message in messages:
            shortened.append(_cut(message, characters) if message["role"] in roles else message)
        return Fitted(shortened, encode(shortened))

    def within(characters: int, tokens: int) -> Fitted | None:
        try:
            fitted = with_longest(characters)
        except PromptTooLong:  # A text that is far too long is not even tokenised.
            return None
        return fitted if len(fitted.ids) <= tokens else None

    longest = max((len(message["content"]) for message in messages if message["role"] in roles), default=0)
    if not longest:
        return with_longest(longest)
    if whole := within(longest, room):
        return whole
    best = within(0, room)
    if best is None:
        return with_longest(longest)
    spare_tokens = (room - len(best.ids)) // 2
    target = len(best.ids) + spare_tokens
    low, high = 0, min(longest, spare_tokens * MOST_CHARACTERS_PER_TOKEN)
    while high - low > max(1, low // 20):
        middle = (low + high) // 2
        if fitted := within(middle, target):
            best, low = fitted, middle
        else:
            high = middle
    counts[RESULTS_CUT] += sum(new is not old for new, old in zip(best.messages, messages, strict=True))
    return best


def _cut(message: Message, characters: int) -> Message:
    """The message with that many characters of its text, and a note. The very same message if that is no shorter."""
    text = message["content"]
    start = int(characters * START_SHARE)
    end = len(text) - (characters - start)
    shorter = text[:start] + NOTE.format(count=end - start) + text[end:]
    if len(shorter) >= len(text):
        return message
    cut = message | {"content": shorter}
    returned = cut.pop("returned", None)
    if isinstance(returned, list):
        cut["returned"] = _first_items(returned, start)
    return cut


def _first_items(items: list[Any], characters: int) -> list[Any]:
    """Those that begin within the first `characters` of the list's JSON, and at least one."""
    for count, item in enumerate(items, 1):
        characters -= len(json.dumps(item, ensure_ascii=False)) + len(", ")
        if characters <= 0:
            return items[:count]
    return items
