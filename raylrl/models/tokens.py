"""Text to tokens, such that a special token's spelling inside a message stays text.

Before a message goes through the chat template, each such spelling in it is swapped for a numbered placeholder. The
special tokens that are left in the template's output are then its own, and the placeholders are tokenised as text.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from raylrl.conversation.types import Message
from raylrl.errors import PromptTooLong
from raylrl.models.template import MARK

# Unicode non-characters, which are reserved for a program's own use.
PLACEHOLDER = re.compile("\ufdd0(\\d+)\ufdd1")
LEAD = "\ufdd3"
CHARACTERS_AT_ONCE = 200_000
CUE_CHARACTERS = 200


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the spellings to hide. Our own marks are among them, so that no text can forge one."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, [*longest_first, "\ufdd0", MARK])))


class Quotes(list[str]):
    """The spellings that have been hidden in one conversation, by their placeholders' numbers."""

    def hidden_in(self, message: Message, spellings: re.Pattern[str]) -> Message:
        return {key: value if key == "role" else self._hidden(value, spellings) for key, value in message.items()}

    def _hidden(self, value: Any, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return spellings.sub(self._placeholder, value)
        if isinstance(value, list):
            return [self._hidden(item, spellings) for item in value]
        if isinstance(value, dict):
            return {self._hidden(key, spellings): self._hidden(inner, spellings) for key, inner in value.items()}
        return value

    def _placeholder(self, match: re.Match[str]) -> str:
        self.append(match[0])
        return f"\ufdd0{len(self) - 1}\ufdd1"


class Encoder:
    def __init__(self, name: str, tokenizer: Any, max_length: int) -> None:
        self._name, self._tokenizer, self._max_length = name, tokenizer, max_length

    def rendered(self, text: str, quotes: Quotes, *, is_continuation: bool = False) -> list[int]:
        """The ids of a template's output, in which `quotes` were hidden. A continuation follows other tokens."""
        first, *rest = PLACEHOLDER.split(text)
        ids = self._continued_markup(first) if is_continuation else self.markup(first)
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            ids += self._quote(quotes[int(number)])
            ids += self._continued_markup(after)
        return ids

    def text(self, text: str) -> list[int]:
        """The ids of a text in which nothing is a special token."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def markup(self, text: str) -> list[int]:
        """The ids of a text in which each special token's spelling is that token."""
        # Tokenising takes 250 times a text's size in memory, so one that is far too long is refused by its beginning.
        size = max(CHARACTERS_AT_ONCE, 8 * self._max_length)
        while size < len(text):
            if len(self._tokenizer.encode(text[:size], add_special_tokens=False)) > 2 * self._max_length:
                raise PromptTooLong(
                    f"the prompt is too long: its {len(text):,} characters are far beyond the context of "
                    f"{self._max_length} tokens (models.{self._name}.max_model_len)"
                )
            size *= 4
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def raw(self, text: str) -> list[int]:
        """The ids of a text that goes through no template, with one BOS if the tokenizer adds one."""
        ids, bos = self.markup(text), [self._tokenizer.bos_token_id]
        wants_bos = self._tokenizer.encode("a")[:1] == bos
        return bos + ids if wants_bos and ids[:1] != bos else ids

    def continuation(self, text: str) -> list[int]:
        """The same as `text`, for a piece that does not begin its sequence."""
        return self.text(self._lead + text)[self._lead_tokens :]

    def last_boundary(self, text: str) -> int:
        """Where the last special token near the text's end begins, or 0. Cutting there changes none of the ids."""
        found = self._boundaries.finditer(text, max(len(text) - CUE_CHARACTERS, 0))
        return max((match.start() for match in found), default=0)

    @cached_property
    def _boundaries(self) -> re.Pattern[str]:
        """The special tokens that take in no white space before them, and are matched as they are spelled."""
        added = self._tokenizer.added_tokens_decoder.values()
        spellings = [token.content for token in added if token.special and not (token.lstrip or token.normalized)]
        return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")

    def _continued_markup(self, text: str) -> list[int]:
        return self.markup(self._lead + text)[self._lead_tokens :]

    def _quote(self, spelling: str) -> list[int]:
        ids = self.continuation(spelling)
        if self._added.get(spelling) in ids:  # An added token that is not special is never split of its own accord.
            return self.continuation(spelling[0]) + self.continuation(spelling[1:])
        return ids

    @cached_property
    def _added(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @cached_property
    def _lead(self) -> str:
        """SentencePiece puts a space before a text. A piece from the middle is therefore tokenised after a lead."""
        return "" if self.text(LEAD + "a") == self.text(LEAD) + self.text("a") else LEAD

    @cached_property
    def _lead_tokens(self) -> int:
        return len(self.text(self._lead))
