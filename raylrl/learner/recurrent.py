"""Convolutions and the gated delta rule over a packed tree. A branch continues from its prefix, and sees no other.

transformers has no interface for these, as it has for attention. Its hybrids call two functions of their own module,
so those are replaced while a layer runs. The layer's projections still see the whole pack at once.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from raylrl.errors import first_line
from raylrl.learner.attention import mismatch, trial_examples
from raylrl.learner.packing import Pack, pack

CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
CHUNK_TOKENS = 64  # The delta rule pads each sequence to a multiple of this.


class Segment(NamedTuple):
    """A run of stored tokens, from which no branch forks before its end."""

    start: int
    end: int
    after: int  # The end of the segment that it continues, or 0.


class Recurrence:
    """One pack's order of work, which all of its layers share. Without `uses_kernels`, they run as plain torch."""

    def __init__(self, tree: Pack, *, uses_kernels: bool = True) -> None:
        self._device, self._uses_kernels = tree.input_ids.device, uses_kernels
        self._starts, self._forks = [0, *accumulate(tree.branch_lengths)], tree.forks
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}

    def functions(self, namespace: dict[str, Any]) -> dict[str, Callable[..., Any]]:
        """What takes the place of a model's own functions."""
        ours: dict[str, Any] = {CONVOLUTION: self._convolve, DELTA_RULE: self._scan}
        own = {
            it: namespace[it] if self._uses_kernels else inspect.unwrap(namespace[it]) for it in ours if it in namespace
        }
        return {name: partial(ours[name], it) for name, it in own.items()}

    def _convolve(
        self,
        own: Callable[..., Tensor],
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **unused: Any,
    ) -> Tensor:
        """inputs: [1, channels, tokens]. Each branch is laid out after the last tokens of its prefix."""
        if (width := weight.shape[-1]) not in self._layouts:
            self._layouts[width] = self._layout(width - 1)
        gathered, kept = self._layouts[width]
        laid_out = pad(inputs.mT, (0, 0, 1, 0)).index_select(1, gathered).mT
        return own(laid_out, weight, bias, activation=activation).mT.index_select(1, kept).mT

    def _layout(self, context: int) -> tuple[Tensor, Tensor]:
        """The tokens to gather, counted from 1 so that 0 is padding, and where the pack's own then lie."""
        before = np.arange(-1, self._starts[-1]).clip(min=0)
        before[np.array(self._starts[:-1]) + 1] = self._forks
        gathered, is_own = list[Any](), list[bool]()
        for (start, end), fork in zip(pairwise(self._starts), self._forks, strict=True):
            earlier = list(accumulate(range(context - 1), lambda token, _: before[token], initial=fork))[:context]
            gathered += [earlier[::-1], np.arange(start, end) + 1]
            is_own += [False] * context + [True] * (end - start)
        kept = torch.tensor(np.flatnonzero(is_own), device=self._device)
        return torch.tensor(np.concatenate(gathered), device=self._device).long(), kept

    def _scan(
        self,
        own: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """Each tensor is [1, tokens, heads, ...]. Padding has g and beta of zero, which leave a state as it is."""
        segments = sorted(it for batch in self._batches for it in batch)
        pieces = [
            dict(zip(segments, it[0].split([end - start for start, end, _ in segments]), strict=True))
            for it in (query, key, value, g, beta)
        ]
        states, outputs = dict[int, Tensor](), dict[Segment, Tensor]()
        for batch in self._batches:
            q, k, v, decay, rate = (pad_sequence([of[it] for it in batch], batch_first=True) for of in pieces)
            initial = torch.stack([states[it.after] for it in batch]) if batch[0].after else None
            output, final = own(
                q,
                k,
                v,
                g=decay,
                beta=rate,
                initial_state=initial,
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            for segment, tokens, state in zip(batch, output.unbind(), final.unbind(), strict=True):
                outputs[segment], states[segment.end] = tokens[: segment.end - segment.start], state
        return torch.cat([outputs[it] for it in segments])[None], None

    @cached_property
    def _batches(self) -> list[list[Segment]]:
        """Segments that lie as deep in the tree run together, if padding at most doubles the work of each."""
        forks, depths = dict(zip(self._starts, self._forks, strict=False)), {0: 0}
        batches = defaultdict[tuple[int, int], list[Segment]](list)
        for start, end in pairwise(sorted({*self._starts, *self._forks})):
            after = forks.get(start, start)
            depths[end] = depths[after] + 1
            batches[depths[end], ((end - start - 1) // CHUNK_TOKENS).bit_length()].append(Segment(start, end, after))
        return [batches[it] for it in sorted(batches)]


def follow_trees(model: Any) -> None:
    """Makes each decoder layer take a `recurrence`. It is an argument, so gradient checkpointing passes it again."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, *arguments: Any, recurrence: Recurrence, **options: Any) -> Any:
    namespace = _namespace(layer)
    with _replaced(namespace, recurrence.functions(namespace)):
        return type(layer).forward(layer, *arguments, **options)


def recurrence_fault(model: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries any installed kernels on a small tree against plain torch, gradients included. None if they agree."""
    tree, namespace = pack(trial_examples()).to(device), _namespace(model.get_decoder())
    generator, tokens = torch.Generator().manual_seed(0), len(tree.input_ids)
    shapes = (1, 3 * 128, tokens), (3 * 128, 4), (1, tokens, 2), (1, tokens, 2)
    inputs = [torch.randn(it, generator=generator).to(device, dtype).requires_grad_() for it in shapes]

    def outcome(uses_kernels: bool) -> list[Tensor]:
        functions = Recurrence(tree, uses_kernels=uses_kernels).functions(namespace)
        output = functions[CONVOLUTION](inputs[0], inputs[1], activation="silu")
        if DELTA_RULE in functions:
            parts = (it.unflatten(-1, (2, -1)) for it in output.mT.chunk(3, -1))
            output, _ = functions[DELTA_RULE](*parts, -inputs[2].float().exp() / 20, inputs[3].sigmoid(), True)
        gradients = torch.autograd.grad(output.float().square().sum(), inputs, allow_unused=True)
        return [output, *(it for it in gradients if it is not None)]

    try:
        return mismatch(outcome(True), outcome(False))
    except Exception as error:  # Another package's kernels fail in their own ways.
        return first_line(error)


@contextmanager
def _replaced(namespace: dict[str, Any], functions: dict[str, Any]) -> Iterator[None]:
    """Within this, a module's code calls `functions` in place of its own of the same names."""
    own = {name: namespace[name] for name in functions}
    namespace.update(functions)
    try:
        yield
    finally:
        namespace.update(own)


def _namespace(module: Any) -> dict[str, Any]:
    return vars(sys.modules[type(module).__module__])
