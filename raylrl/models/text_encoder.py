"""Turns text into token ids, such that a special token's spelling inside a message stays ordinary text.

Otherwise a message that contains "<|im_end|>" could end its own turn and forge another. So before a message goes
through the chat template, each such spelling in it is *hidden*: it is replaced by a numbered placeholder. The special
tokens that are left in the template's output are then the template's own, and each placeholder is tokenised as the text
that it stands for. *Markup* is text in which a special token's spelling does mean that token.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong
from raylrl.models.template import MARKER

# These are Unicode non-characters, which are reserved for a program's own use.
PLACEHOLDER_START = "\ufdd0"
PLACEHOLDER_END = "\ufdd1"
DUMMY_PREFIX = "\ufdd3"
PLACEHOLDER = re.compile(rf"{PLACEHOLDER_START}(\d+){PLACEHOLDER_END}")

# A text is tokenised at once if it is within either of these limits. The length of a longer one is checked first.
UNCHECKED_CHARACTERS = 200_000
UNCHECKED_CHARACTERS_PER_CONTEXT_TOKEN = 8
CHECKED_PART_GROWTH = 4  # Each check reads this many times as much of the text as the check before it.

BOUNDARY_SEARCH_CHARACTERS = 200  # This is enough for the generation prompt that ends a prompt.
MATCHES_NOTHING = re.compile("(?!)")


def pattern_to_hide(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the spellings. It matches raylrl's own markers too, so that no text can forge one."""
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = [re.escape(spelling) for spelling in (*longest_first, PLACEHOLDER_START, MARKER)]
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
            return {
                self._hide_in_value(key, pattern): self._hide_in_value(inner_value, pattern)
                for key, inner_value in value.items()
            }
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

        A continuation is a text that follows other tokens in its sequence.
        """
        # After the first piece of markup, a placeholder's number alternates with the markup that follows it.
        first_markup, *later_pieces = PLACEHOLDER.split(text)
        ids = self._encode_continued_markup(first_markup) if is_continuation else self._encode_markup(first_markup)
        for number, following_markup in zip(later_pieces[::2], later_pieces[1::2], strict=True):
            ids += self._encode_hidden_spelling(hidden[int(number)])
            ids += self._encode_continued_markup(following_markup)
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Returns the ids of a text in which nothing is a special token."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def encode_continued_text(self, text: str) -> list[int]:
        """Returns the ids of a text in which nothing is a special token, and which follows other tokens."""
        return self.encode_text(self._dummy_prefix + text)[self._dummy_prefix_length :]

    def encode_raw(self, text: str) -> list[int]:
        """Returns the ids of markup that goes through no chat template, with one BOS if the tokenizer adds one."""
        ids = self._encode_markup(text)
        bos = [self._tokenizer.bos_token_id]
        tokenizer_adds_bos = self._tokenizer.encode("a")[:1] == bos
        if tokenizer_adds_bos and ids[:1] != bos:
            return bos + ids
        return ids

    def last_boundary(self, text: str) -> int:
        """Returns the index at which the last special token near the end of `text` begins, or 0 if there is none.

        The text before that index and the text from it on can be tokenised separately, with no change in the ids.
        """
        search_start = max(len(text) - BOUNDARY_SEARCH_CHARACTERS, 0)
        matches = self._boundary_tokens.finditer(text, search_start)
        return max((match.start() for match in matches), default=0)

    @cached_property
    def _boundary_tokens(self) -> re.Pattern[str]:
        """A pattern for the special tokens that absorb no white space before them, and are matched as spelled."""
        spellings = []
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and not token.lstrip and not token.normalized:
                spellings.append(token.content)
        if not spellings:
            return MATCHES_NOTHING
        longest_first = sorted(spellings, key=len, reverse=True)
        return re.compile("|".join(re.escape(spelling) for spelling in longest_first))

    def _encode_markup(self, text: str) -> list[int]:
        self._refuse_if_far_too_long(text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _encode_continued_markup(self, text: str) -> list[int]:
        return self._encode_markup(self._dummy_prefix + text)[self._dummy_prefix_length :]

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Raises PromptTooLong if the beginning of `text` alone has over twice as many tokens as the context.

        Tokenising takes 250 times a text's size in memory, so such a text must not be tokenised whole.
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
        # The tokenizer never splits an added token that is not special, so that one is tokenised in two parts.
        if self._added_token_ids.get(spelling) in ids:
            return self.encode_continued_text(spelling[0]) + self.encode_continued_text(spelling[1:])
        return ids

    @cached_property
    def _added_token_ids(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def _dummy_prefix(self) -> str:
        """The text to put before a piece from the middle of a sequence, and whose tokens are then dropped.

        SentencePiece puts a space before every text, which would be wrong there. Other tokenizers need no prefix.
        """
        ids_together = self.encode_text(DUMMY_PREFIX + "a")
        ids_apart = self.encode_text(DUMMY_PREFIX) + self.encode_text("a")
        return "" if ids_together == ids_apart else DUMMY_PREFIX

    @cached_property
    def _dummy_prefix_length(self) -> int:
        """The number of tokens in `_dummy_prefix`."""
        return len(self.encode_text(self._dummy_prefix))
