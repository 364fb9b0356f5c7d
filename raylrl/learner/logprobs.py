"""A language model as the learner sees it: a pack in, the log-probs of its targets out, and for PPO their values."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from raylrl.learner import packing
from raylrl.learner.attention import TREE_ATTENTION, Kernel, branch_by_branch, fused, kernel_fault, trial_examples
from raylrl.learner.compiled_head import compile_head
from raylrl.learner.compiled_layers import compile_modules
from raylrl.learner.compiling import Compiler
from raylrl.learner.head import ChunkedHead, ValueHead, entropies_of
from raylrl.learner.packing import Pack
from raylrl.learner.recurrent import Recurrence, follow_trees, recurrence_fault
from raylrl.models.architecture import Architecture
from raylrl.models.logits import plain_logprobs, sampling_logits, use_fp32_head
from raylrl.models.twin import twin_fault
from raylrl.records import Example

if TYPE_CHECKING:  # DeepSpeed takes seconds to import, and only a learner's workers need it.
    from raylrl.learner.sequence_parallel import SequenceParallel

TRIAL_SEQUENCES, TRIAL_TOKENS = 8, 256  # The compiler tunes its kernels for the first pack that it sees.


@dataclass(frozen=True)
class FastPaths:
    """Why a model cannot take each fast path, or None where it can."""

    no_packing: str | None = None
    no_chunked_head: str | None = None

    @staticmethod
    def of(model: Any, max_length: int | None = None) -> "FastPaths":
        """A path is taken only if it gives plain transformers' result on the model's twin. `model` needs no weights."""
        if not isinstance(model.get_output_embeddings(), nn.Linear):
            return FastPaths(*["its output head has an adapter"] * 2)
        obstacle = Architecture.of(model).sharing_obstacle(max_length) or twin_fault(model.config, _packing_error)
        return FastPaths(obstacle, obstacle and twin_fault(model.config, _chunked_head_error))

    def __str__(self) -> str:
        if not self.no_packing:
            return "packs sequences as a tree, and computes a shared prompt once"
        head = "an unchunked head" if self.no_chunked_head else "a chunked head"
        return f"falls back to one sequence at a time with {head}, which is slower: {self.no_packing}"


class LogProbModel(nn.Module):
    """Takes over `model`. `notes` says which fast paths it could not use."""

    def __init__(
        self, model: Any, stop_ids: list[int], paths: FastPaths | None = None, *, has_values: bool = False
    ) -> None:
        super().__init__()
        head, paths = model.get_output_embeddings(), paths or FastPaths.of(model)
        self.value_head = ValueHead(head.in_features) if has_values else None
        self.model, self.stop_ids = model, stop_ids
        self.architecture = architecture = Architecture.of(model)
        self.kernel: Kernel = branch_by_branch
        self.split: SequenceParallel | None = None
        self.is_packed = self.shares_prefixes = not paths.no_packing
        self.notes = [] if self.is_packed else [f"The learner {paths}."]
        self._chunks_head, self._uses_recurrent_kernels = not paths.no_chunked_head, True
        if self.is_packed:
            model.set_attn_implementation(TREE_ATTENTION)
            if architecture.recurrent_layers:
                follow_trees(model)
        if self._chunks_head:
            model.set_output_embeddings(
                ChunkedHead(head.weight, stop_ids, head.bias, architecture.logit_scale, architecture.logit_softcap)
            )
        else:
            use_fp32_head(model)

    def split_over(self, split: "SequenceParallel") -> None:
        """From now on, all ranks of its group must pass the same packs."""
        self.split = split
        self.model.set_attn_implementation(split.ATTENTION)

    def try_kernel(self, device: torch.device, dtype: torch.dtype, kernel: Kernel = fused) -> None:
        """Adopts a fast attention kernel, if it proves right on this device for each kind of layer."""
        if not self.is_packed:
            return
        faults = (kernel_fault(kernel, it, device, dtype) for it in dict.fromkeys(self.architecture.attention))
        if fault := next(filter(None, faults), None):
            # Branch by branch, a GPU would align its causal mask with the same FlashAttention, so that is not trusted.
            self.shares_prefixes = False
            self.notes.append(f"The fast attention kernel failed its check, so packs share no prompts: {fault}.")
        else:
            self.kernel = kernel
        if self.architecture.recurrent_layers and (fault := recurrence_fault(self.model, device, dtype)):
            self._uses_recurrent_kernels = False
            self.notes.append(f"The recurrent layers' kernels failed their check, so plain torch runs them: {fault}.")

    def try_compiled_head(self, device: torch.device, dtype: torch.dtype, compiler: Compiler | None = None) -> None:
        if self._chunks_head and (fault := compile_head(self.model.get_output_embeddings(), device, dtype, compiler)):
            self.notes.append(f"The compiled head failed its check, so it runs uncompiled, which is slower: {fault}.")

    def try_compiled_layers(
        self, predict: Callable[[Pack], object], *, whole: bool, compiler: Compiler | None = None
    ) -> None:
        """Compiles `whole` layers if they are of a plain kind, and else their norms. `predict` calls this module.

        Layers before the first trained one are left alone, so that the backward pass still ends there.
        """
        architecture, device = self.architecture, next(self.parameters()).device
        layers = (it for it in self.model.modules() if isinstance(it, GradientCheckpointingLayer))
        modules = list(dropwhile(_is_frozen, layers))
        if not (whole and self.is_packed) or architecture.experts or architecture.recurrent_layers or self.split:
            modules = [it for layer in modules for it in layer.modules() if type(it).__name__.endswith("RMSNorm")]
        vocabulary = self.model.config.get_text_config().vocab_size
        sequences = np.random.default_rng(0).integers(vocabulary, size=(TRIAL_SEQUENCES, TRIAL_TOKENS))
        tree = self.pack([Example(it, len(it) - 2) for it in sequences[: None if self.is_packed else 1]]).to(device)
        if modules and (fault := compile_modules(modules, partial(predict, tree), compiler)):
            self.notes.append(f"The compiled layers failed their check, so they run plain, which is slower: {fault}.")

    def plan(self, examples: Sequence[Example], *, ranks: int, budget: int) -> list[list[list[int]]]:
        return packing.plan(examples, ranks=ranks, budget=budget if self.is_packed else 0, share=self.shares_prefixes)

    def pack(self, examples: Sequence[Example]) -> Pack:
        return packing.pack(examples, share=self.shares_prefixes)

    def forward(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        """[trained] log-probs and entropies in fp32, under the sampler's temperature and `min_tokens`; and values."""
        logprobs, entropies, hidden = self._chunked(tree) if self._chunks_head else self._unchunked(tree)
        whole = partial(self.split.joined, tree=tree) if self.split else lambda it: it
        return whole(logprobs), whole(entropies), whole(self.value_head(hidden)) if self.value_head else None

    def _chunked(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor]:
        as_tree: dict[str, Any] = {}
        own = self.split.own_part(tree) if self.split else tree
        if self.is_packed:
            as_tree = {"position_ids": own.position_ids[None], "tree": tree, "kernel": self.kernel, "split": self.split}
            if self.architecture.recurrent_layers:
                as_tree["recurrence"] = Recurrence(tree, uses_kernels=self._uses_recurrent_kernels)
        output = self.model.base_model(input_ids=own.input_ids[None], use_cache=False, **as_tree)
        hidden = output.last_hidden_state[0, own.read_at]
        logprobs, entropies = self.model.get_output_embeddings()(hidden, own)
        if self.split and tree.replay and own.replay:
            assert own.replay.logprobs is not None and own.replay.is_cut_off is not None
            tree.replay.logprobs = self.split.joined(own.replay.logprobs, tree)
            tree.replay.is_cut_off = self.split.joined(own.replay.is_cut_off.float(), tree).bool()
        return logprobs, entropies, hidden

    def _unchunked(self, tree: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        read_at, has_values = tree.read_at, self.value_head is not None
        output = self.model(
            input_ids=tree.input_ids[None], use_cache=False, logits_to_keep=read_at, output_hidden_states=has_values
        )
        kept = output.logits[0]
        if len(kept) != len(read_at):  # Some models ignore logits_to_keep.
            kept = kept[read_at]
        logits = sampling_logits(kept, tree.temperatures, tree.cannot_stop, self.stop_ids)
        if tree.replay:
            tree.replay.fill_in(logits.__getitem__, tree.targets, logits.shape[1])
        everything = logits.log_softmax(-1)
        del logits  # The memory plan counts no such copy beside the entropy's.
        logprobs = everything.gather(1, tree.targets[:, None])[:, 0]
        return logprobs, entropies_of(everything), output.hidden_states[-1][0, read_at] if has_values else None


def _is_frozen(module: nn.Module) -> bool:
    return not any(it.requires_grad for it in module.parameters())


@torch.enable_grad()
def errors_against_plain(model: Any, paths: FastPaths) -> tuple[float, float]:
    """The largest gap to plain transformers' log-probs on a small tree, and the gradient's error over its norm."""
    module, examples = LogProbModel(copy.deepcopy(model), [], paths), trial_examples()
    packs = [examples] if module.is_packed else [[it] for it in examples]
    ours = torch.cat([module(module.pack(it))[0] for it in packs])
    plain = torch.cat([plain_logprobs(model, torch.tensor(it.ids))[it.prompt_length - 1 :] for it in examples])
    weights = torch.linspace(-1, 2, len(plain))
    actual, expected = (
        torch.cat(
            [
                it.flatten()
                for it in torch.autograd.grad(logprobs @ weights, list(of.parameters()), materialize_grads=True)
            ]
        )
        for logprobs, of in ((ours, module.model), (plain, model))
    )
    return (ours - plain).abs().max().item(), ((actual - expected).norm() / expected.norm()).item()


def _packing_error(twin: Any) -> float:
    return sum(errors_against_plain(twin, FastPaths()))


def _chunked_head_error(twin: Any) -> float:
    return sum(errors_against_plain(twin, FastPaths(no_packing="only the head is tried")))
