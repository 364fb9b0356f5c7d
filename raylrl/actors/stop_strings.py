"""Ends a sampled completion at a stop string, such as "</answer>".

Stop strings are text, and a completion is token ids, so the ids are decoded to look for them. The completion keeps its
tokens up to and including the token that completes the first stop string.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raylrl.records import Completion

MAX_BYTES_PER_CHARACTER = 4  # In UTF-8.


@dataclass(frozen=True)
class StopStrings:
    """One request's stop strings, with the means to find them in token ids."""

    strings: Sequence[str]
    decode: Callable[[list[int]], str]
    """Turns token ids into text."""

    def appear_at_end_of(self, ids: list[int]) -> bool:
        """Returns whether the last tokens of `ids`, the completion so far, contain a stop string.

        Call this after every sampled token. To be quick, it looks only at the end of the completion.
        """
        # Each token has at least one byte, so a stop string spans at most as many tokens as it has bytes.
        max_string_tokens = max(len(string.encode()) for string in self.strings)
        # A character's bytes can be split over several tokens. The margin lets a character that begins before the stop
        # string's first token be decoded whole.
        tail_ids = ids[-(max_string_tokens + MAX_BYTES_PER_CHARACTER) :]
        if not self._text_has_stop_string(tail_ids):
            return False
        # The tail may begin in the middle of a character, and so decode to text that the completion does not have.
        return self._text_has_stop_string(ids)

    def cut_after_first(self, completion: Completion) -> Completion:
        """Returns the completion without any tokens that follow a stop string.

        The inference engine may have sampled past the string. For example, vLLM ignores stop strings until a
        completion has `min_tokens` tokens.
        """
        ids = completion.token_ids
        if not self._text_has_stop_string(ids):
            return completion

        def prefix_has_stop_string(length: int) -> bool:
            return self._text_has_stop_string(ids[:length])

        # As the length grows, the test gives False, ..., False, True, ..., True. A binary search finds the first True.
        # If no shorter prefix has a stop string, the search returns `len(ids)`.
        kept_length = bisect_left(range(len(ids)), True, key=prefix_has_stop_string)
        kept_tokens = completion.tokens.first(kept_length)  # This cuts the ids together with their log-probs.
        return replace(completion, finish_reason="stop", tokens=kept_tokens)

    def _text_has_stop_string(self, ids: list[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)
