"""A language model as the learner sees it: a pack in, the log-probs of its targets out, and for PPO their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raylrl.learner import packing
from raylrl.learner.attention import TREE_ATTENTION, Kernel, branch_by_branch, kernel_fault, variable_length
from raylrl.learner.compiled_head import Compiler, compile_head
from raylrl.learner.head import ChunkedHead, ValueHead, entropies_of
from raylrl.learner.packing import Pack
from raylrl.models.logits import sampling_logits, use_fp32_head
from raylrl.models.prefix_sharing import sharing_obstacle
from raylrl.records import Example


def packing_obstacle(model: Any) -> str | None:
    """Why `model` cannot be packed as a tree, or None."""
    has_adapted_head = type(model.get_output_embeddings()) is not nn.Linear
    return sharing_obstacle(model.config) or ("its output head has an adapter" if has_adapted_head else None)


class LogProbModel(nn.Module):
    """Takes over `model`. `notes` says which fast paths it could not use."""

    def __init__(self, model: Any, stop_ids: list[int], *, has_values: bool = False) -> None:
        super().__init__()
        self.value_head = ValueHead(model.get_output_embeddings().in_features) if has_values else None
        self.model = model
        self.stop_ids = stop_ids
        self.kernel: Kernel = branch_by_branch
        self.notes: list[str] = []
        obstacle = packing_obstacle(model)
        self.is_packed = self.shares_prefixes = obstacle is None
        if obstacle:
            self.notes.append(f"The learner falls back to one sequence at a time, which is slower: {obstacle}.")
            use_fp32_head(model)
        else:
            model.set_attn_implementation(TREE_ATTENTION)
            model.lm_head = ChunkedHead(model.lm_head.weight, stop_ids)

    def try_kernel(self, device: torch.device, dtype: torch.dtype, kernel: Kernel = variable_length) -> None:
        """Adopts a fast attention kernel, if it proves right on this device."""
        if not self.is_packed:
            return
        if fault := kernel_fault(kernel, self.model.config, device, dtype):
            self.shares_prefixes = False
            self.notes.append(f"The fast attention kernel failed its check, so packs share no prompts: {fault}.")
        else:
            self.kernel = kernel

    def try_compiled_head(self, device: torch.device, dtype: torch.dtype, compiler: Compiler | None = None) -> None:
        # A compiler picks among kernels by timing them, so two runs may round differently.
        is_wanted = self.is_packed and not torch.are_deterministic_algorithms_enabled()
        if is_wanted and (fault := compile_head(self.model.lm_head, device, dtype, compiler)):
            self.notes.append(f"The compiled head failed its check, so it runs uncompiled, which is slower: {fault}.")

    def plan(self, examples: Sequence[Example], *, ranks: int, budget: int) -> list[list[list[int]]]:
        return packing.plan(examples, ranks=ranks, budget=budget if self.is_packed else 0, share=self.shares_prefixes)

    def pack(self, examples: Sequence[Example]) -> Pack:
        return packing.pack(examples, share=self.shares_prefixes)

    def forward(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        """[trained] log-probs and entropies in fp32, under the sampler's temperature and `min_tokens`; and values."""
        logprobs, entropies, hidden = self._packed(tree) if self.is_packed else self._one_sequence(tree)
        return logprobs, entropies, self.value_head(hidden) if self.value_head else None

    def _packed(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.model.model(
            input_ids=tree.input_ids[None],
            position_ids=tree.position_ids[None],
            use_cache=False,
            tree=tree,
            kernel=self.kernel,
        ).last_hidden_state[0, tree.read_at]
        return *self.model.lm_head(hidden, tree), hidden

    def _one_sequence(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        read_at, has_values = tree.read_at, self.value_head is not None
        output = self.model(
            input_ids=tree.input_ids[None], use_cache=False, logits_to_keep=read_at, output_hidden_states=has_values
        )
        kept = (
            output.logits[0] if len(output.logits[0]) == len(read_at) else output.logits[0, read_at]
        )  # Some keep all.
        logits = sampling_logits(kept, tree.temperatures, tree.cannot_stop, self.stop_ids)
        everything = logits.log_softmax(-1)
        logprobs = everything.gather(1, tree.targets[:, None])[:, 0]
        return logprobs, entropies_of(everything), output.hidden_states[-1][0, read_at] if has_values else None
