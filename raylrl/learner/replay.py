"""What a sampler with the learner's own weights would have made of each sampled token.

The loss differentiates the whole tempered distribution, p. Under top-k, top-p or a repetition penalty an engine draws
from another, q(p), and reports that one's log-probs: vLLM offers no others that include the temperature. The weight
that corrects for an engine's stale p' is therefore q(p) / q(p'), for which the learner must work out q(p).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raylrl.algos.truncation import penalized, truncated_logprobs
from raylrl.records import Example

LOGITS_PER_BLOCK = {"cpu": 2**22, "cuda": 2**25}  # Sorting needs whole rows, so a block is some rows of the logits.
NUCLEUS_CANDIDATES = 4096


@dataclass
class Replay:
    """The sampling of a pack's targets. A forward pass over a pack that has one fills in its last two fields."""

    top_ks: Tensor  # [trained]
    top_ps: Tensor  # [trained]
    penalties: Tensor  # [trained]
    ids: Tensor  # Those of all examples, one after another.
    contexts: Tensor  # [trained, 2] The first and the last place in `ids` of what precedes each target.
    longest_penalized: int  # The longest sequence that has a penalty, or 0.
    candidates: int
    logprobs: Tensor | None = None  # [trained]
    is_cut_off: Tensor | None = None  # [trained]

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device) -> "Replay | None":
        """None if every example was drawn from the learner's own distribution."""
        if not any(example.needs_replay for example in examples):
            return None
        contexts: list[tuple[int, int]] = []
        first = longest_penalized = 0
        candidates = 1
        for example in examples:
            for turn in example.turns:
                contexts += [(first, first + position - 1) for position in turn]
            first += len(example.ids)
            candidates = max(candidates, example.top_k or (NUCLEUS_CANDIDATES if example.top_p < 1 else 1))
            if example.repetition_penalty != 1:
                longest_penalized = max(longest_penalized, len(example.ids))
        lengths = [example.trained_tokens for example in examples]

        def by_target(values: list[float], dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.repeat(values, lengths), dtype=dtype, device=device)

        return Replay(
            top_ks=by_target([example.top_k for example in examples], torch.int64),
            top_ps=by_target([example.top_p for example in examples], torch.float32),
            penalties=by_target([example.repetition_penalty for example in examples], torch.float32),
            ids=torch.tensor(np.concatenate([example.ids for example in examples]), dtype=torch.int64, device=device),
            contexts=torch.tensor(contexts, device=device),
            longest_penalized=longest_penalized,
            candidates=candidates,
        )

    def of_targets(self, rows: Tensor | slice) -> "Replay":
        return replace(
            self,
            top_ks=self.top_ks[rows],
            top_ps=self.top_ps[rows],
            penalties=self.penalties[rows],
            contexts=self.contexts[rows],
        )

    @torch.no_grad()
    def fill_in(self, logits_of: Callable[[slice], Tensor], targets: Tensor, vocabulary: int) -> None:
        """`logits_of(rows)` gives those targets' tempered logits, [rows, vocabulary]. targets: [trained]."""
        size = max(LOGITS_PER_BLOCK[targets.device.type] // max(vocabulary, self.longest_penalized), 1)
        self.logprobs = torch.empty_like(targets, dtype=torch.float32)
        self.is_cut_off = torch.empty_like(targets, dtype=torch.bool)
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            logits = logits_of(rows)
            if self.longest_penalized:
                logits = penalized(logits, self._seen_ids(rows), self.penalties[rows])
            self.logprobs[rows], self.is_cut_off[rows] = truncated_logprobs(
                logits, targets[rows], self.top_ks[rows], self.top_ps[rows], candidates=self.candidates
            )

    def _seen_ids(self, rows: slice) -> Tensor:
        """[rows, longest_penalized]: the ids before each target, of which the last is repeated to fill the row."""
        first, last = self.contexts[rows].split(1, dim=1)
        places = first + torch.arange(self.longest_penalized, device=first.device)
        return self.ids[places.minimum(last)]
