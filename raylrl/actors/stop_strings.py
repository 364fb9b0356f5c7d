"""Finds where a completion ends for a stop string: with the token that completes the first such string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raylrl.records import Completion

CONTEXT_TOKENS = 4  # A token's text may depend on the tokens before it, as a character has up to this many bytes.


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    decode: Callable[[list[int]], str]
    """Turns token ids into text."""

    def are_reached(self, ids: list[int]) -> bool:
        """Returns whether the last tokens of `ids` complete a stop string. Ask after each token that is sampled.

        To be quick, it decodes only the last few tokens, and the whole sequence only to confirm a find.
        """
        longest_in_bytes = max(len(string.encode()) for string in self.strings)  # At worst, each byte is a token.
        last_ids = ids[-(longest_in_bytes + CONTEXT_TOKENS) :]
        return self._occur_in(last_ids) and self._occur_in(ids)

    def cut(self, completion: Completion) -> Completion:
        """Returns the completion without any tokens that follow a stop string.

        An engine may have sampled on past the string, as vLLM does until a reply has `min_tokens`.
        """
        ids = completion.token_ids
        if not self._occur_in(ids):
            return completion
        # This is a binary search for the fewest tokens that contain a stop string.
        kept_count = bisect_left(range(len(ids)), True, key=lambda count: self._occur_in(ids[:count]))
        return replace(completion, finish_reason="stop", tokens=completion.tokens.first(kept_count))

    def _occur_in(self, ids: list[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)
