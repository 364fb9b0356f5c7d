"""Replays the sampler's top-k, top-p and repetition penalty on the learner's own logits.

The loss differentiates the model's whole distribution at the sampling temperature. Call that p. Under top-k, top-p or a
repetition penalty, an engine draws from a changed distribution, q(p), and reports the log-probs of q(p).
Those are the only log-probs that vLLM offers with the temperature applied.

The engine's weights may be stale, so its distribution is some p', and it reports q(p'). The importance weight that
corrects for this is q(p) / q(p'). So the learner has to work out q(p) for each *target*, a token that gets a loss.

In shapes, [trained] counts the targets of a micro-batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raylrl.algos.truncation import logprobs_after_top_k_top_p, with_repetition_penalty
from raylrl.records import Example

LOGITS_PER_BLOCK = {"cpu": 2**22, "cuda": 2**25}
"""The most logits to hold at once. Sorting needs all logits of a target, so a block holds whole targets."""

NUCLEUS_CANDIDATES = 4096
"""How many of the likeliest tokens are sorted for top-p, if no top-k limits them.

If top-p keeps more tokens than this, its log-probs are off by less than 1 / `NUCLEUS_CANDIDATES`.
"""


@dataclass
class SamplingReplay:
    """How each target of a micro-batch was sampled. The forward pass fills in `logprobs` and `is_cut_off`."""

    top_ks: Tensor
    """[trained] The top-k, which is 0 where there is none."""
    top_ps: Tensor
    """[trained] The top-p, which is 1 where there is none."""
    penalties: Tensor
    """[trained] The repetition penalty, which is 1 where there is none."""
    ids: Tensor
    """The token ids of all examples, one example after another."""
    contexts: Tensor
    """[trained, 2] The first and the last index in `ids` of the tokens that come before each target."""
    longest_penalized: int
    """The length of the longest sequence that has a repetition penalty, or 0 if none has."""
    candidates: int
    """How many of each target's likeliest tokens have to be sorted."""
    logprobs: Tensor | None = None
    """[trained] Each target's log-prob under q(p)."""
    is_cut_off: Tensor | None = None
    """[trained] True where top-k or top-p leaves the target out of q(p)."""

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device) -> "SamplingReplay | None":
        """Returns the replay for a micro-batch of `examples`, or None if all were sampled without such settings."""
        if not any(example.needs_sampling_replay for example in examples):
            return None
        contexts: list[tuple[int, int]] = []
        example_start = 0
        longest_penalized = 0
        candidates = 1
        for example in examples:
            for turn in example.turns:  # A turn is a range of positions in `example.ids` that hold targets.
                contexts += [(example_start, example_start + position - 1) for position in turn]
            example_start += len(example.ids)
            if example.top_k:
                candidates = max(candidates, example.top_k)
            elif example.top_p < 1:
                candidates = max(candidates, NUCLEUS_CANDIDATES)
            if example.repetition_penalty != 1:
                longest_penalized = max(longest_penalized, len(example.ids))

        target_counts = [example.trained_tokens for example in examples]

        def for_each_target(value_by_example: list[float], dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.repeat(value_by_example, target_counts), dtype=dtype, device=device)

        return SamplingReplay(
            top_ks=for_each_target([example.top_k for example in examples], torch.int64),
            top_ps=for_each_target([example.top_p for example in examples], torch.float32),
            penalties=for_each_target([example.repetition_penalty for example in examples], torch.float32),
            ids=torch.tensor(np.concatenate([example.ids for example in examples]), dtype=torch.int64, device=device),
            contexts=torch.tensor(contexts, device=device),
            longest_penalized=longest_penalized,
            candidates=candidates,
        )

    def select_targets(self, rows: Tensor | slice) -> "SamplingReplay":
        """Returns the replay of only the targets that `rows` selects."""
        return replace(
            self,
            top_ks=self.top_ks[rows],
            top_ps=self.top_ps[rows],
            penalties=self.penalties[rows],
            contexts=self.contexts[rows],
        )

    @torch.no_grad()
    def fill_in_logprobs(self, logits_of: Callable[[slice], Tensor], targets: Tensor, vocabulary: int) -> None:
        """Computes `logprobs` and `is_cut_off`, for a block of targets at a time.

        `targets` has their ids: [trained]. `logits_of(rows)` returns the logits of a slice of them, already divided by
        the temperature: [rows, vocabulary].
        """
        row_width = max(vocabulary, self.longest_penalized)  # A row of `_seen_ids` may be longer than a row of logits.
        rows_per_block = max(LOGITS_PER_BLOCK[targets.device.type] // row_width, 1)
        self.logprobs = torch.empty_like(targets, dtype=torch.float32)
        self.is_cut_off = torch.empty_like(targets, dtype=torch.bool)
        for start in range(0, len(targets), rows_per_block):
            rows = slice(start, start + rows_per_block)
            logits = logits_of(rows)
            if self.longest_penalized:
                logits = with_repetition_penalty(logits, self._seen_ids(rows), self.penalties[rows])
            logprobs, is_cut_off = logprobs_after_top_k_top_p(
                logits, targets[rows], self.top_ks[rows], self.top_ps[rows], candidates=self.candidates
            )
            self.logprobs[rows] = logprobs
            self.is_cut_off[rows] = is_cut_off

    def _seen_ids(self, rows: slice) -> Tensor:
        """Returns the ids that come before each target: [rows, longest_penalized].

        A shorter row is filled up by repeating its last id, which does not change the penalty.
        """
        first_indices, last_indices = self.contexts[rows].split(1, dim=1)
        indices = first_indices + torch.arange(self.longest_penalized, device=first_indices.device)
        return self.ids[indices.minimum(last_indices)]
