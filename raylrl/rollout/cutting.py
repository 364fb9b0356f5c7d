"""Cuts tools' results that do not fit a model's context. Otherwise a correct tool call could end its trajectory."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong

RESULTS_CUT = "results/cut"  # The counter of the messages that an episode has cut.
NOTE = "\n[{count} characters are cut here, as this was too long.]\n"
# This share of what is kept comes from a text's start. The rest is from its end, where an error or a question often is.
START_SHARE = 0.75
MAX_CHARACTERS_PER_TOKEN = 16
SEARCH_PRECISION = 20  # The search for the longest cut that fits stops when it is within one part in this many.

Encode = Callable[[list[Message]], list[int]]


class Fitted(NamedTuple):
    messages: list[Message]
    ids: list[int]


def cut_to_fit(
    messages: list[Message], encode: Encode, room: int, counts: Counter[str], roles: Collection[str] = ("tool",)
) -> Fitted:
    """Returns the messages and their token ids, with the longest messages cut if there are more than `room` ids.

    Only messages with one of the `roles` are cut, and each is counted in `counts`. They are cut to take half of the
    room that all else leaves, so that the model can call a tool again. If no cut would make the messages fit, they
    stay whole, and the caller meets the overflow.
    """

    def cut_and_encode(max_characters: int) -> Fitted:
        cut_messages = []
        for message in messages:
            cut_messages.append(_cut_message(message, max_characters) if message["role"] in roles else message)
        return Fitted(cut_messages, encode(cut_messages))

    def try_cut(max_characters: int, max_tokens: int) -> Fitted | None:
        """Returns the messages cut to `max_characters` each, or None if they still exceed `max_tokens`."""
        try:
            fitted = cut_and_encode(max_characters)
        except PromptTooLong:  # A text that is far too long is not even tokenised.
            return None
        return fitted if len(fitted.ids) <= max_tokens else None

    longest_text = max((len(message["content"]) for message in messages if message["role"] in roles), default=0)
    if longest_text == 0:
        return cut_and_encode(longest_text)
    uncut = try_cut(longest_text, room)
    if uncut is not None:
        return uncut
    best = try_cut(0, room)
    if best is None:
        return cut_and_encode(longest_text)

    # A binary search finds about the most characters for which the messages take half of the spare room.
    spare_tokens = (room - len(best.ids)) // 2
    target_tokens = len(best.ids) + spare_tokens
    low = 0
    high = min(longest_text, spare_tokens * MAX_CHARACTERS_PER_TOKEN)
    while high - low > max(1, low // SEARCH_PRECISION):
        middle = (low + high) // 2
        fitted = try_cut(middle, target_tokens)
        if fitted is None:
            high = middle
        else:
            best = fitted
            low = middle
    message_pairs = zip(best.messages, messages, strict=True)
    counts[RESULTS_CUT] += sum(cut["content"] != original["content"] for cut, original in message_pairs)
    return best


def _cut_message(message: Message, max_characters: int) -> Message:
    """Returns the message with `max_characters` of its text and a note in the middle, unless that is no shorter."""
    text = message["content"]
    cut_from = int(max_characters * START_SHARE)
    cut_to = len(text) - (max_characters - cut_from)
    cut_text = text[:cut_from] + NOTE.format(count=cut_to - cut_from) + text[cut_to:]
    if len(cut_text) >= len(text):
        return message
    cut_message = message | {"content": cut_text}
    # "returned" is the tool's value itself, for reward functions in TRL's style. It is kept, cut, if it is a list.
    returned = cut_message.pop("returned", None)
    if isinstance(returned, list):
        cut_message["returned"] = _first_items(returned, cut_from)
    return cut_message


def _first_items(items: list[Any], max_characters: int) -> list[Any]:
    """Returns the items that begin within the first `max_characters` of the list's JSON, and at least one."""
    characters = 0
    for count, item in enumerate(items, start=1):
        characters += len(json.dumps(item, ensure_ascii=False)) + len(", ")
        if characters >= max_characters:
            return items[:count]
    return items
