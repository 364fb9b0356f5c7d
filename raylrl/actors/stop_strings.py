"""Where a completion ends for a stop string: with the token that completes the first one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raylrl.records import Completion

CONTEXT_TOKENS = 4  # A token's text may depend on those before it, as a character has up to this many bytes.


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    decode: Callable[[list[int]], str]

    def are_reached(self, ids: list[int]) -> bool:
        """Ask after each token. It decodes only the last few, unless those hold a string."""
        longest = max(len(it.encode()) for it in self.strings)  # At worst, each byte is a token.
        return self._are_in(ids[-longest - CONTEXT_TOKENS :]) and self._are_in(ids)

    def cut(self, completion: Completion) -> Completion:
        """Drops what was sampled after a string that the engine let pass, as vLLM does before `min_tokens`."""
        ids = completion.token_ids
        if not self._are_in(ids):
            return completion
        count = bisect_left(range(len(ids)), True, key=lambda count: self._are_in(ids[:count]))
        return replace(completion, finish_reason="stop", tokens=completion.tokens.first(count))

    def _are_in(self, ids: list[int]) -> bool:
        text = self.decode(ids)
        return any(it in text for it in self.strings)
