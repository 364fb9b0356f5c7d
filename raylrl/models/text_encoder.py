"""Turns text into token ids, such that a special token's spelling inside a message stays ordinary text.

A token's *spelling* is its text, such as "<|im_end|>". If a message that contains this spelling were tokenised as
usual, the message could end its own turn and forge another. This is prevented in three steps:

1. `HiddenSpellings` *hides* each such spelling in a message, by replacing it with a numbered placeholder.
2. The chat template renders the messages. Every special token in its output is now the template's own.
3. `TextEncoder` tokenises that output, and turns each placeholder into ordinary tokens for the original text.

*Markup* is text in which a special token's spelling does mean that token, such as the template's output. An *added
token* is any token that was added to the tokenizer's vocabulary, whether or not it is flagged as special.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong
from raylrl.models.template import MARKER_CHARACTER

# These are Unicode non-characters, which are reserved for a program's own use.
PLACEHOLDER_START = "\ufdd0"
PLACEHOLDER_END = "\ufdd1"
DUMMY_PREFIX = "\ufdd3"  # See `TextEncoder._dummy_prefix`.
PLACEHOLDER = re.compile(rf"{PLACEHOLDER_START}(\d+){PLACEHOLDER_END}")

# A text is tokenised straight away if its length is within the first limit, or within the second times the model's
# context. Of a longer text, only the beginning is tokenised at first, to check that the text is not far too long.
UNCHECKED_CHARACTERS = 200_000
UNCHECKED_CHARACTERS_PER_CONTEXT_TOKEN = 8
CHECKED_PART_GROWTH = 4  # Each check reads this many times as much of the text as the check before it.

# How far from a text's end its last special token is looked for. This covers a chat template's generation prompt.
BOUNDARY_SEARCH_CHARACTERS = 200
MATCHES_NOTHING = re.compile("(?!)")


def pattern_to_hide(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a regular expression that matches any of the spellings, preferring the longest.

    It also matches two characters to which raylrl gives a meaning, so that a message cannot forge either: the start of
    a placeholder, and the marker that is put into a conversation to find a position in the template's output.
    """
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = [re.escape(spelling) for spelling in (*longest_first, PLACEHOLDER_START, MARKER_CHARACTER)]
    return re.compile("|".join(alternatives))


class HiddenSpellings(list[str]):
    """The spellings that have been hidden in one conversation. A placeholder's number is an index into this list."""

    def hide_in(self, message: Message, pattern: re.Pattern[str]) -> Message:
        """Returns a copy of the message with a placeholder for each match of `pattern`, in all fields but the role."""
        copied_message = {}
        for key, value in message.items():
            copied_message[key] = value if key == "role" else self._hide_in_value(value, pattern)
        return copied_message

    def _hide_in_value(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(self._new_placeholder, value)
        if isinstance(value, list):
            return [self._hide_in_value(element, pattern) for element in value]
        if isinstance(value, dict):
            safe_dict = {}
            for key, inner_value in value.items():
                safe_key = self._hide_in_value(key, pattern)
                safe_dict[safe_key] = self._hide_in_value(inner_value, pattern)
            return safe_dict
        return value

    def _new_placeholder(self, match: re.Match[str]) -> str:
        number = len(self)
        self.append(match.group())
        return f"{PLACEHOLDER_START}{number}{PLACEHOLDER_END}"


class TextEncoder:
    """Tokenises text for the model called `name`, whose context is `max_length` tokens."""

    def __init__(self, name: str, tokenizer: Any, max_length: int) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._max_length = max_length

    def encode_rendered(self, text: str, hidden: HiddenSpellings, *, is_continuation: bool = False) -> list[int]:
        """Returns the ids of a chat template's output, whose placeholders stand for the `hidden` spellings.

        Set `is_continuation` if the ids will be appended to other ids, so that the tokenizer adds no leading space.
        """
        # The split gives [markup, a placeholder's number, markup, the next placeholder's number, markup, ...].
        first_markup, *later_pieces = PLACEHOLDER.split(text)
        placeholder_numbers = later_pieces[::2]
        markup_after_placeholders = later_pieces[1::2]

        ids = self._encode_continued_markup(first_markup) if is_continuation else self._encode_markup(first_markup)
        for number, following_markup in zip(placeholder_numbers, markup_after_placeholders, strict=True):
            ids += self._encode_hidden_spelling(hidden[int(number)])
            ids += self._encode_continued_markup(following_markup)
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Returns the ids of plain text. A special token's spelling in it is split into ordinary tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def encode_continued_text(self, text: str) -> list[int]:
        """Like `encode_text`, but for text that follows other tokens, so the tokenizer must add no leading space."""
        return self.encode_text(self._dummy_prefix + text)[self._dummy_prefix_length :]

    def encode_raw(self, text: str) -> list[int]:
        """Returns the ids of a prompt that goes through no chat template, and is read as markup.

        If the tokenizer usually adds a BOS token, the ids begin with one, whether or not the text spells it out.
        """
        ids = self._encode_markup(text)
        bos = [self._tokenizer.bos_token_id]
        tokenizer_adds_bos = self._tokenizer.encode("a")[:1] == bos  # Any sample text will do.
        if tokenizer_adds_bos and ids[:1] != bos:
            return bos + ids
        return ids

    def last_special_token_start(self, text: str) -> int:
        """Returns the index at which the last special token near the end of `text` begins, or 0 if there is none.

        The text before that index and the text from it on can be tokenised separately, with no change in the ids.
        """
        search_start = max(len(text) - BOUNDARY_SEARCH_CHARACTERS, 0)
        matches = self._boundary_tokens.finditer(text, search_start)
        return max((match.start() for match in matches), default=0)

    @cached_property
    def _boundary_tokens(self) -> re.Pattern[str]:
        """A pattern for the special tokens before which a text can be cut without changing its ids.

        This excludes a token with `lstrip`, which absorbs the white space before it, and a token with `normalized`,
        which the tokenizer looks for only after it has normalised the text.
        """
        spellings = []
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and not token.lstrip and not token.normalized:
                spellings.append(token.content)
        if not spellings:
            return MATCHES_NOTHING
        longest_first = sorted(spellings, key=len, reverse=True)
        return re.compile("|".join(re.escape(spelling) for spelling in longest_first))

    def _encode_markup(self, text: str) -> list[int]:
        """Returns the ids of text in which a special token's spelling means that token."""
        self._refuse_if_far_too_long(text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _encode_continued_markup(self, text: str) -> list[int]:
        """Like `_encode_markup`, but for text that follows other tokens, so the tokenizer must add no leading space."""
        return self._encode_markup(self._dummy_prefix + text)[self._dummy_prefix_length :]

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Raises PromptTooLong if the beginning of `text` alone has over twice as many tokens as the context.

        Tokenising takes 250 times a text's size in memory, so a huge text must not be tokenised whole. Ever longer
        beginnings of the text are tokenised instead.
        """
        checked_characters = max(UNCHECKED_CHARACTERS, UNCHECKED_CHARACTERS_PER_CONTEXT_TOKEN * self._max_length)
        while checked_characters < len(text):
            beginning_ids = self._tokenizer.encode(text[:checked_characters], add_special_tokens=False)
            if len(beginning_ids) > 2 * self._max_length:
                raise PromptTooLong(
                    f"the prompt is too long: its {len(text):,} characters are far beyond the context of "
                    f"{self._max_length} tokens (models.{self._name}.max_model_len)"
                )
            checked_characters *= CHECKED_PART_GROWTH

    def _encode_hidden_spelling(self, spelling: str) -> list[int]:
        """Returns ordinary tokens that spell out an added token."""
        ids = self.encode_continued_text(spelling)
        # `split_special_tokens` does not split an added token that is not flagged as special, such as Qwen's
        # <tool_call>. Tokenising the first character apart from the rest keeps the tokenizer from recognising it.
        added_token_id = self._added_token_ids.get(spelling)
        if added_token_id in ids:
            return self.encode_continued_text(spelling[0]) + self.encode_continued_text(spelling[1:])
        return ids

    @cached_property
    def _added_token_ids(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def _dummy_prefix(self) -> str:
        """The text that keeps the tokenizer from adding a space before a continuation. It is empty if none is added.

        A SentencePiece tokenizer puts a space before every text, which is wrong in the middle of a sequence. So a
        continuation is tokenised with this prefix before it. The prefix gets the space, and its tokens are dropped.
        """
        # The two lists differ if the tokenizer adds a space when "a" starts a text.
        ids_together = self.encode_text(DUMMY_PREFIX + "a")
        ids_apart = self.encode_text(DUMMY_PREFIX) + self.encode_text("a")
        return "" if ids_together == ids_apart else DUMMY_PREFIX

    @cached_property
    def _dummy_prefix_length(self) -> int:
        """The number of tokens in `_dummy_prefix`."""
        return len(self.encode_text(self._dummy_prefix))
