"""A language model as the learner sees it: a pack goes in, and the log-probs of its targets come out.

A *pack* is a micro-batch's sequences in one row, stored as a prefix tree so that shared tokens are computed once. Its
*targets* are the tokens that get a loss, and [trained] in a shape counts them. For each target, `predictor_indices`
says which token of the row predicts it, and `cannot_stop` says whether `min_tokens` banned the stop tokens there.
A pack has a `replay` only if some reply was sampled with top-k, top-p or a repetition penalty. The forward pass then
also stores there each target's log-prob under those settings, and `is_cut_off`: whether top-k or top-p excludes it.

There are two fast paths: packing, and a *chunked head*, which never holds all the logits at once. Each is used only if
it agrees with plain transformers on the model's *miniature*, a tiny random model of the same architecture. On CUDA,
fused kernels and torch.compile are checked too. Whatever fails its check is left out, with a note for the user.

A *rank* is one of the learner's processes. A *fault* says why a check failed, and is None if the check passed.
"""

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
from raylrl.learner.attention import (
    TREE_ATTENTION,
    Kernel,
    fused_attention,
    kernel_fault,
    per_branch_attention,
    trial_examples,
)
from raylrl.learner.compiled_head import compile_head
from raylrl.learner.compiled_layers import compile_modules
from raylrl.learner.compiling import Compiler
from raylrl.learner.head import ChunkedHead, ValueHead, entropies_of
from raylrl.learner.packing import Pack
from raylrl.learner.recurrent import TreeRecurrence, add_recurrence_argument, recurrence_fault
from raylrl.models.architecture import Architecture
from raylrl.models.logits import plain_logprobs, sampling_logits, use_fp32_head
from raylrl.models.miniature import fast_path_fault_on_miniature
from raylrl.records import Example

if TYPE_CHECKING:  # DeepSpeed takes seconds to import, and only a learner's workers need it.
    from raylrl.learner.sequence_parallel import SequenceParallel

# The compiler tunes its kernels for the first pack that it sees, so that pack has a realistic size.
TRIAL_SEQUENCES = 8
TRIAL_TOKENS = 256


@dataclass(frozen=True)
class FastPathObstacles:
    """For each fast path, the reason why a model cannot take it, or None if the model can."""

    packing_obstacle: str | None = None
    chunked_head_obstacle: str | None = None

    @staticmethod
    def of(model: Any, max_length: int | None = None) -> "FastPathObstacles":
        """Returns the obstacles for `model` with sequences of up to `max_length`. The model needs no weights."""
        if not isinstance(model.get_output_embeddings(), nn.Linear):
            reason = "its output head has an adapter"
            return FastPathObstacles(packing_obstacle=reason, chunked_head_obstacle=reason)
        packing_obstacle = Architecture.of(model).prefix_sharing_obstacle(max_length)
        if not packing_obstacle:
            packing_obstacle = fast_path_fault_on_miniature(model.config, _packing_error)
        if not packing_obstacle:  # The check of packing uses the chunked head too, so both have passed.
            return FastPathObstacles()
        return FastPathObstacles(
            packing_obstacle=packing_obstacle,
            chunked_head_obstacle=fast_path_fault_on_miniature(model.config, _chunked_head_error),
        )

    def __str__(self) -> str:
        """Returns the rest of a sentence that begins with "The learner"."""
        if not self.packing_obstacle:
            return "packs sequences as a tree, and computes a shared prompt once"
        head = "an unchunked head" if self.chunked_head_obstacle else "a chunked head"
        return f"falls back to one sequence at a time with {head}, which is slower: {self.packing_obstacle}"


class LogProbModel(nn.Module):
    """Wraps a transformers model, whose attention and head it replaces in place.

    `stop_ids` are the tokens that end a reply. `notes` tells the user which fast paths the model cannot use.
    """

    def __init__(
        self, model: Any, stop_ids: list[int], obstacles: FastPathObstacles | None = None, *, has_values: bool = False
    ) -> None:
        super().__init__()
        if obstacles is None:
            obstacles = FastPathObstacles.of(model)
        lm_head = model.get_output_embeddings()
        self.value_head = ValueHead(lm_head.in_features) if has_values else None
        self.model = model
        self.stop_ids = stop_ids
        self.architecture = Architecture.of(model)
        # This kernel takes the tree one branch at a time, and runs anywhere. `try_fast_kernels` may adopt a faster one.
        self.kernel: Kernel = per_branch_attention
        self.sequence_parallel: SequenceParallel | None = None  # This is set if several ranks share each pack.
        self.is_packed = not obstacles.packing_obstacle
        self.shares_prefixes = self.is_packed
        self.notes: list[str] = []
        self._has_chunked_head = not obstacles.chunked_head_obstacle
        self._uses_recurrent_kernels = True

        if self.is_packed:
            model.set_attn_implementation(TREE_ATTENTION)
            if self.architecture.recurrent_layer_count:
                add_recurrence_argument(model)  # The layers then accept the `recurrence` of `_with_chunked_head`.
        else:
            self.notes.append(f"The learner {obstacles}.")

        if self._has_chunked_head:
            chunked_head = ChunkedHead(
                lm_head.weight,
                stop_ids,
                lm_head.bias,
                scale=self.architecture.logit_scale,
                softcap=self.architecture.logit_softcap,
            )
            model.set_output_embeddings(chunked_head)
        else:
            use_fp32_head(model)

    def use_sequence_parallel(self, sequence_parallel: "SequenceParallel") -> None:
        """Turns on sequence parallelism. All processes in its group must then pass the same packs."""
        self.sequence_parallel = sequence_parallel
        self.model.set_attn_implementation(sequence_parallel.ATTENTION_NAME)

    def try_fast_kernels(self, device: torch.device, dtype: torch.dtype, kernel: Kernel = fused_attention) -> None:
        """Adopts a fast attention kernel if it proves right on this device. Checks any recurrent kernels likewise."""
        if not self.is_packed:
            return
        attention_fault = self._attention_fault(kernel, device, dtype)
        if attention_fault:
            # On a GPU, the fallback kernel also relies on FlashAttention, to align the causal mask of a sequence whose
            # prefix is shared. That cannot be trusted now either, so no prefix is shared.
            self.shares_prefixes = False
            self.notes.append(
                f"The fast attention kernel failed its check, so packs share no prompts: {attention_fault}."
            )
        else:
            self.kernel = kernel

        if self.architecture.recurrent_layer_count:
            fault = recurrence_fault(self.model, device, dtype)
            if fault:
                self._uses_recurrent_kernels = False
                self.notes.append(
                    f"The recurrent layers' kernels failed their check, so plain torch runs them: {fault}."
                )

    def _attention_fault(self, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns what is wrong with `kernel` on the first kind of attention layer on which it fails, if any."""
        kinds_of_layer = dict.fromkeys(self.architecture.attention_layers)  # This drops repeats, and keeps the order.
        for layer in kinds_of_layer:
            fault = kernel_fault(kernel, layer, device, dtype)
            if fault:
                return fault
        return None

    def try_compiled_head(self, device: torch.device, dtype: torch.dtype, compiler: Compiler | None = None) -> None:
        """Compiles the chunked head, if the compiled code proves right on this device."""
        if not self._has_chunked_head:
            return
        fault = compile_head(self.model.get_output_embeddings(), device, dtype, compiler)
        if fault:
            self.notes.append(f"The compiled head failed its check, so it runs uncompiled, which is slower: {fault}.")

    def try_compiled_layers(
        self, predict: Callable[[Pack], object], *, whole_layers: bool, compiler: Compiler | None = None
    ) -> None:
        """Compiles the model's layers, if the compiled code proves right. `predict` runs this module on a pack.

        Only the layers' norms are compiled, unless `whole_layers` is set, and the model packs its sequences and
        has no experts, no recurrent layers and no sequence parallelism.
        """
        modules = self._modules_to_compile(whole_layers)
        if not modules:
            return
        vocabulary = self.model.config.get_text_config().vocab_size
        sequences = np.random.default_rng(0).integers(vocabulary, size=(TRIAL_SEQUENCES, TRIAL_TOKENS))
        if not self.is_packed:
            sequences = sequences[:1]
        # The head is not what is checked here, so two targets in each sequence are enough.
        examples = [Example(ids, prompt_length=len(ids) - 2) for ids in sequences]
        device = next(self.parameters()).device
        trial_pack = self.pack_examples(examples).to(device)
        fault = compile_modules(modules, forward_pass=partial(predict, trial_pack), compiler=compiler)
        if fault:
            self.notes.append(f"The compiled layers failed their check, so they run plain, which is slower: {fault}.")

    def _modules_to_compile(self, whole_layers: bool) -> list[nn.Module]:
        all_layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        # The layers before the first trained one are left alone, so that the backward pass still ends at that layer.
        layers = list(dropwhile(_is_frozen, all_layers))
        has_special_layers = self.architecture.expert_modules or self.architecture.recurrent_layer_count
        if whole_layers and self.is_packed and not has_special_layers and self.sequence_parallel is None:
            return layers
        norms = []
        for layer in layers:
            norms += [module for module in layer.modules() if type(module).__name__.endswith("RMSNorm")]
        return norms

    def plan_micro_batches(self, examples: Sequence[Example], *, ranks: int, max_tokens: int) -> list[list[list[int]]]:
        """Returns each rank's micro-batches, as lists of indices into `examples`, of up to `max_tokens` each."""
        if not self.is_packed:
            max_tokens = 0  # Every sequence is then over the limit, and gets a micro-batch to itself.
        return packing.plan_micro_batches(
            examples, ranks=ranks, max_tokens=max_tokens, share_prefixes=self.shares_prefixes
        )

    def pack_examples(self, examples: Sequence[Example]) -> Pack:
        """Returns the examples as one pack, which shares their prefixes if this model can."""
        return packing.pack_examples(examples, share_prefixes=self.shares_prefixes)

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns each target's log-prob, entropy and, with a value head, value. Each is [trained], in fp32.

        The log-probs and entropies are under the sampler's temperature and `min_tokens`.
        """
        if self._has_chunked_head:
            logprobs, entropies, hidden = self._with_chunked_head(pack)
        else:
            logprobs, entropies, hidden = self._with_plain_head(pack)
        logprobs = self._gather_from_ranks(logprobs, pack)
        entropies = self._gather_from_ranks(entropies, pack)
        values = None
        if self.value_head is not None:
            values = self._gather_from_ranks(self.value_head(hidden), pack)
        return logprobs, entropies, values

    def _gather_from_ranks(self, for_own_targets: Tensor, pack: Pack) -> Tensor:
        """Returns a value for every target of the pack. Under sequence parallelism, each rank computed only some."""
        if self.sequence_parallel is None:
            return for_own_targets
        return self.sequence_parallel.gather_target_values(for_own_targets, pack)

    def _with_chunked_head(self, pack: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the log-probs, the entropies and the last hidden states of this rank's targets."""
        own_part = pack if self.sequence_parallel is None else self.sequence_parallel.own_part(pack)
        tree_options: dict[str, Any] = {}  # transformers passes these on to each layer, and to its attention function.
        if self.is_packed:
            tree_options = {
                "position_ids": own_part.position_ids[None],
                "tree": pack,
                "kernel": self.kernel,
                "sequence_parallel": self.sequence_parallel,
            }
            if self.architecture.recurrent_layer_count:
                tree_options["recurrence"] = TreeRecurrence(pack, uses_kernels=self._uses_recurrent_kernels)
        output = self.model.base_model(input_ids=own_part.input_ids[None], use_cache=False, **tree_options)
        hidden = output.last_hidden_state[0, own_part.predictor_indices]
        chunked_head = self.model.get_output_embeddings()
        logprobs, entropies = chunked_head(hidden, own_part)

        # The head has filled in the replay for this rank's targets only, so its results are gathered too.
        if self.sequence_parallel and pack.replay and own_part.replay:
            assert own_part.replay.logprobs is not None and own_part.replay.is_cut_off is not None
            pack.replay.logprobs = self.sequence_parallel.gather_target_values(own_part.replay.logprobs, pack)
            pack.replay.is_cut_off = self.sequence_parallel.gather_target_values(
                own_part.replay.is_cut_off.float(), pack
            ).bool()
        return logprobs, entropies, hidden

    def _with_plain_head(self, pack: Pack) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the targets' log-probs and entropies, and for a value head their last hidden states."""
        has_values = self.value_head is not None
        output = self.model(
            input_ids=pack.input_ids[None],
            use_cache=False,
            logits_to_keep=pack.predictor_indices,
            output_hidden_states=has_values,
        )
        raw_logits = output.logits[0]
        if len(raw_logits) != len(pack.predictor_indices):  # Some models ignore `logits_to_keep`.
            raw_logits = raw_logits[pack.predictor_indices]
        logits = sampling_logits(raw_logits, pack.temperatures, pack.cannot_stop, self.stop_ids)
        if pack.replay:  # The replay reads the logits a slice of targets at a time, through `logits_of`.
            pack.replay.fill_in_logprobs(logits_of=logits.__getitem__, targets=pack.targets, vocabulary=logits.shape[1])
        all_logprobs = logits.log_softmax(-1)
        # The entropies need a temporary tensor as large as the logits. raylrl's estimate of the GPU memory that a run
        # needs assumes that the logits are freed before that.
        del logits

        logprobs = all_logprobs.gather(1, pack.targets[:, None])[:, 0]
        entropies = entropies_of(all_logprobs)
        hidden = output.hidden_states[-1][0, pack.predictor_indices] if has_values else None
        return logprobs, entropies, hidden


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@torch.enable_grad()
def errors_against_transformers(model: Any, obstacles: FastPathObstacles) -> tuple[float, float]:
    """Compares the fast paths that `obstacles` leaves open with plain transformers, on a few small examples.

    Returns the largest gap between their log-probs, and the error of the gradient relative to the gradient's norm.
    """
    fast_module = LogProbModel(copy.deepcopy(model), stop_ids=[], obstacles=obstacles)
    examples = trial_examples()
    micro_batches = [examples] if fast_module.is_packed else [[example] for example in examples]

    fast_parts = []
    for micro_batch in micro_batches:
        logprobs, _entropies, _values = fast_module(fast_module.pack_examples(micro_batch))
        fast_parts.append(logprobs)
    fast = torch.cat(fast_parts)

    plain_parts = []
    for example in examples:
        logprobs_after_first_token = plain_logprobs(model, torch.tensor(example.ids))
        plain_parts.append(logprobs_after_first_token[example.prompt_length - 1 :])
    plain = torch.cat(plain_parts)

    token_weights = torch.linspace(-1, 2, len(plain))  # Unequal weights show up tokens that were mixed up.
    fast_gradient = _flat_gradient(fast @ token_weights, fast_module.model)
    plain_gradient = _flat_gradient(plain @ token_weights, model)
    largest_gap = (fast - plain).abs().max().item()
    gradient_error = ((fast_gradient - plain_gradient).norm() / plain_gradient.norm()).item()
    return largest_gap, gradient_error


def _flat_gradient(loss: Tensor, model: nn.Module) -> Tensor:
    """Returns the gradient of `loss` for all of the model's parameters, as one vector."""
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _packing_error(miniature: Any) -> float:
    """Returns one number for how far both fast paths together are from plain transformers."""
    logprob_gap, gradient_error = errors_against_transformers(miniature, FastPathObstacles())
    return logprob_gap + gradient_error


def _chunked_head_error(miniature: Any) -> float:
    """Returns one number for how far the chunked head alone is from plain transformers."""
    logprob_gap, gradient_error = errors_against_transformers(
        miniature, FastPathObstacles(packing_obstacle="only the head is tried")
    )
    return logprob_gap + gradient_error
