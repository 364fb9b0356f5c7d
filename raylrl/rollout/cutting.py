"""Cuts tools' results that do not fit a model's context. Otherwise a correct tool call could end its trajectory."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong

CUT_MESSAGES_COUNTER = "results/cut"  # The counter of the messages that an episode has cut.
CUT_NOTICE = "\n[{count} characters are cut here, as this was too long.]\n"
# This share of what is kept comes from a text's start. The rest is from its end, where an error or a question often is.
START_SHARE = 0.75
MAX_CHARACTERS_PER_TOKEN = 16  # A generous guess, which only sets the upper end of the search in `cut_to_fit`.
SEARCH_PRECISION = 20  # The search for the most characters to keep stops when it is within 1/20 of the answer.

EncodeMessages = Callable[[list[Message]], list[int]]


class EncodedMessages(NamedTuple):
    messages: list[Message]
    ids: list[int]


def cut_to_fit(
    messages: list[Message], encode: EncodeMessages, room: int, counts: Counter[str], roles: Collection[str] = ("tool",)
) -> EncodedMessages:
    """Returns the messages and their token ids, with the longest messages cut if there are more than `room` ids.

    Only messages with one of the `roles` are cut, and each cut message is counted in `counts`. The cut messages get
    half of the tokens that are left after everything else, so that there is room for a further tool call. If no cut
    would make the messages fit, they are returned whole, and the caller has to deal with the overflow.
    """

    def cut_and_encode(max_characters: int) -> EncodedMessages:
        cut_messages = []
        for message in messages:
            cut_messages.append(_cut_message(message, max_characters) if message["role"] in roles else message)
        return EncodedMessages(cut_messages, encode(cut_messages))

    def try_cut(max_characters: int, max_tokens: int) -> EncodedMessages | None:
        """Returns the messages cut to `max_characters` each, or None if they still exceed `max_tokens`."""
        try:
            fitted = cut_and_encode(max_characters)
        except PromptTooLong:  # A text that is far too long is not even tokenised.
            return None
        return fitted if len(fitted.ids) <= max_tokens else None

    longest_length = max((len(message["content"]) for message in messages if message["role"] in roles), default=0)
    if longest_length == 0:  # There is nothing to cut.
        return cut_and_encode(longest_length)
    uncut = try_cut(max_characters=longest_length, max_tokens=room)
    if uncut is not None:
        return uncut
    best = try_cut(max_characters=0, max_tokens=room)
    if best is None:  # Even the deepest cut does not fit, so the messages stay whole.
        return cut_and_encode(longest_length)

    # `spare_tokens` is half of the room that the deepest cut leaves. A binary search finds about the most characters
    # that each message can keep without using more than that.
    spare_tokens = (room - len(best.ids)) // 2
    target_tokens = len(best.ids) + spare_tokens
    low = 0
    high = min(longest_length, spare_tokens * MAX_CHARACTERS_PER_TOKEN)
    while high - low > max(1, low // SEARCH_PRECISION):
        middle = (low + high) // 2
        fitted = try_cut(middle, target_tokens)
        if fitted is None:
            high = middle
        else:
            best = fitted
            low = middle
    message_pairs = zip(best.messages, messages, strict=True)
    counts[CUT_MESSAGES_COUNTER] += sum(cut["content"] != original["content"] for cut, original in message_pairs)
    return best


def _cut_message(message: Message, max_characters: int) -> Message:
    """Returns the message with only `max_characters` of its text, and a notice in place of the middle that is cut.

    If that would not make the text shorter, the message is returned unchanged.
    """
    text = message["content"]
    cut_from = int(max_characters * START_SHARE)
    cut_to = len(text) - (max_characters - cut_from)
    cut_text = text[:cut_from] + CUT_NOTICE.format(count=cut_to - cut_from) + text[cut_to:]
    if len(cut_text) >= len(text):
        return message
    cut_message = message | {"content": cut_text}
    # A tool's message may also hold the tool's raw value as "returned", for reward functions in TRL's style. A list
    # is shortened to match the text. Any other value is removed.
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
