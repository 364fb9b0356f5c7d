"""Runs the recurrent layers of hybrid models (short convolutions and the gated delta rule) over a tree.

A *tree* is a `Pack`, which stores several sequences in one row and their shared prefixes only once. A *branch* is the
run of tokens that one sequence adds. Its *fork* is the index just after the stored token that it continues from, or 0
if it shares no prefix. Each branch must go on from the state of its own prefix, and must not see the branch that
happens to be stored before it.

transformers has no interface for replacing these operations, as it has for attention. But its hybrid models call them
as two functions of their own Python module, so those are swapped for ours while a layer runs. The layer's projections
still see the whole pack at once.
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
from raylrl.learner.attention import describe_mismatch, trial_examples
from raylrl.learner.packing import Pack, pack_examples

# These are the names of the two functions in a hybrid model's module.
CONVOLUTION = "causal_conv1d_fn"
DELTA_RULE = "torch_chunk_gated_delta_rule"

CHUNK_TOKENS = 64  # The delta rule pads each sequence to a multiple of this.

# The check of the kernels uses these sizes.
TRIAL_HEADS = 2
TRIAL_HEAD_DIM = 64
TRIAL_CONVOLUTION_WIDTH = 4


class Segment(NamedTuple):
    """A run of stored tokens from which no branch forks, except at its end. The delta rule scans it in one go."""

    start: int
    end: int
    previous_end: int
    """The end of the segment whose final state this segment starts from, or 0 if it starts from none."""

    @property
    def length(self) -> int:
        return self.end - self.start


class TreeRecurrence:
    """Runs the convolution and the delta rule over one tree. All layers share it, so the tree is analysed only once.

    With `uses_kernels`, any fast kernels that are installed do the arithmetic. Otherwise plain torch does.
    """

    def __init__(self, tree: Pack, *, uses_kernels: bool = True) -> None:
        self._device = tree.input_ids.device
        self._uses_kernels = uses_kernels
        self._branch_bounds = [0, *accumulate(tree.branch_lengths)]  # Each branch's start, and then the last one's end.
        self._forks = tree.forks
        self._layouts_by_width: dict[int, tuple[Tensor, Tensor]] = {}

    def functions(self, namespace: dict[str, Any]) -> dict[str, Callable[..., Any]]:
        """Returns, by name, replacements for the two functions in `namespace`, the globals of a model's module."""
        wrappers: dict[str, Callable[..., Any]] = {CONVOLUTION: self._convolve_tree, DELTA_RULE: self._scan_tree}
        replacements: dict[str, Callable[..., Any]] = {}
        for name, wrapper in wrappers.items():
            if name not in namespace:
                continue
            original = namespace[name]
            if not self._uses_kernels:  # An installed kernel is a wrapper around the function in plain torch.
                original = inspect.unwrap(original)
            replacements[name] = partial(wrapper, original)
        return replacements

    def _convolve_tree(
        self,
        original: Callable[..., Tensor],
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **unused: Any,
    ) -> Tensor:
        """Returns the causal convolution of `inputs`, [1, channels, tokens], in the same shape.

        The tokens are first laid out so that each branch comes right after a copy of the last tokens of its prefix.
        """
        width = weight.shape[-1]
        if width not in self._layouts_by_width:
            self._layouts_by_width[width] = self._convolution_layout(context_length=width - 1)
        tokens_to_gather, places_of_outputs = self._layouts_by_width[width]
        # `.mT` swaps channels and tokens. `pad` puts a token of zeros first, which the layout refers to as token 0.
        laid_out = pad(inputs.mT, (0, 0, 1, 0)).index_select(1, tokens_to_gather).mT
        outputs = original(laid_out, weight, bias, activation=activation)
        return outputs.mT.index_select(1, places_of_outputs).mT

    def _convolution_layout(self, context_length: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens to lay out for a convolution, and the places in that layout of the branches' own tokens.

        Each branch is preceded by `context_length` tokens of its prefix. Tokens are numbered from 1 here, so that 0 can
        stand for padding. By that numbering, a branch's fork is the last token of its prefix.
        """
        branch_starts = np.array(self._branch_bounds[:-1])
        token_count = self._branch_bounds[-1]
        previous_token = np.arange(-1, token_count).clip(min=0)  # For each token, the one before it in its sequence.
        previous_token[branch_starts + 1] = self._forks

        laid_out: list[Any] = []
        is_own_token: list[bool] = []
        for (start, end), fork in zip(pairwise(self._branch_bounds), self._forks, strict=True):
            context: list[int] = []
            token = fork
            for _ in range(context_length):
                context.insert(0, token)
                token = previous_token[token]
            laid_out.append(context)
            laid_out.append(np.arange(start, end) + 1)
            is_own_token += [False] * context_length
            is_own_token += [True] * (end - start)
        places_of_own_tokens = torch.tensor(np.flatnonzero(is_own_token), device=self._device)
        tokens_to_gather = torch.tensor(np.concatenate(laid_out), device=self._device).long()
        return tokens_to_gather, places_of_own_tokens

    def _scan_tree(
        self,
        original: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """Returns the gated delta rule's output for the whole tree. Each tensor is [1, tokens, heads, ...].

        The parameters have transformers' names: `g` is the log of the state's decay, and `beta` is the rate at which a
        token is written to the state. Padding has zeros for both, which leave the state as it is. The second
        result would be the final state, which training does not need.
        """
        segments = []
        for batch in self._segment_batches:
            segments += batch
        segments.sort()  # This is the order in which they are stored.
        lengths = [segment.length for segment in segments]

        def by_segment(tensor: Tensor) -> dict[Segment, Tensor]:
            return dict(zip(segments, tensor[0].split(lengths), strict=True))

        def padded(pieces: dict[Segment, Tensor], batch: list[Segment]) -> Tensor:
            return pad_sequence([pieces[segment] for segment in batch], batch_first=True)

        queries = by_segment(query)
        keys = by_segment(key)
        values = by_segment(value)
        decays = by_segment(g)
        rates = by_segment(beta)
        states_by_end: dict[int, Tensor] = {}
        outputs: dict[Segment, Tensor] = {}
        for batch in self._segment_batches:
            has_prefixes = batch[0].previous_end > 0  # A batch's segments are equally deep, so this holds for all.
            batch_outputs, final_states = original(
                padded(queries, batch),
                padded(keys, batch),
                padded(values, batch),
                g=padded(decays, batch),
                beta=padded(rates, batch),
                initial_state=_initial_states(batch, states_by_end) if has_prefixes else None,
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            for segment, output, final_state in zip(batch, batch_outputs.unbind(), final_states.unbind(), strict=True):
                outputs[segment] = output[: segment.length]
                states_by_end[segment.end] = final_state
        return torch.cat([outputs[segment] for segment in segments])[None], None

    @cached_property
    def _segment_batches(self) -> list[list[Segment]]:
        """The tree's segments, in batches that are scanned together. A segment comes after the one that it continues.

        Segments share a batch if they are equally deep in the tree, and padding at most doubles the work of each.
        """
        fork_by_branch_start = dict(zip(self._branch_bounds[:-1], self._forks, strict=True))
        segment_bounds = sorted({*self._branch_bounds, *self._forks})
        depth_by_end = {0: 0}
        batches: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for start, end in pairwise(segment_bounds):
            # A segment in the middle of a branch continues the segment that is stored right before it.
            previous_end = fork_by_branch_start.get(start, start)
            depth = depth_by_end[previous_end] + 1
            depth_by_end[end] = depth
            size_class = ((end - start - 1) // CHUNK_TOKENS).bit_length()  # Classes are 1, 2, 3-4, 5-8... chunks long.
            batches[depth, size_class].append(Segment(start, end, previous_end))
        return [batches[depth_and_size] for depth_and_size in sorted(batches)]


def _initial_states(batch: list[Segment], states_by_end: dict[int, Tensor]) -> Tensor:
    return torch.stack([states_by_end[segment.previous_end] for segment in batch])


def add_recurrence_argument(model: Any) -> None:
    """Makes each decoder layer take a `recurrence` argument, and run its recurrent operations through that.

    It is an argument, and not a state of the model, so that gradient checkpointing passes it again when it recomputes.
    """
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(_forward_over_tree, module)


def _forward_over_tree(layer: Any, *arguments: Any, recurrence: TreeRecurrence, **options: Any) -> Any:
    namespace = _globals_of_class(layer)
    with _replaced(namespace, recurrence.functions(namespace)):
        return type(layer).forward(layer, *arguments, **options)


def recurrence_fault(model: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns how any installed kernels differ from plain torch in output or gradients, or None if they agree."""
    tree = pack_examples(trial_examples()).to(device)
    token_count = len(tree.input_ids)
    namespace = _globals_of_class(model.get_decoder())
    generator = torch.Generator().manual_seed(0)

    def random_input(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    channels = 3 * TRIAL_HEADS * TRIAL_HEAD_DIM  # The convolution's output is cut into queries, keys and values.
    hidden = random_input(1, channels, token_count)
    convolution_weight = random_input(channels, TRIAL_CONVOLUTION_WIDTH)
    raw_decays = random_input(1, token_count, TRIAL_HEADS)
    raw_rates = random_input(1, token_count, TRIAL_HEADS)
    inputs = [hidden, convolution_weight, raw_decays, raw_rates]

    def output_and_gradients(uses_kernels: bool) -> list[Tensor]:
        functions = TreeRecurrence(tree, uses_kernels=uses_kernels).functions(namespace)
        output = functions[CONVOLUTION](hidden, convolution_weight, activation="silu")
        if DELTA_RULE in functions:  # Some models have only the convolution.
            log_decays = -raw_decays.float().exp() / 20  # The decay is slow, so that a prefix's state still matters.
            by_head = [part.unflatten(-1, (TRIAL_HEADS, -1)) for part in output.mT.chunk(3, dim=-1)]
            query, key, value = by_head
            output, _ = functions[DELTA_RULE](
                query, key, value, g=log_decays, beta=raw_rates.sigmoid(), use_qk_l2norm_in_kernel=True
            )
        gradients = torch.autograd.grad(output.float().square().sum(), inputs, allow_unused=True)
        used_gradients = [gradient for gradient in gradients if gradient is not None]
        return [output, *used_gradients]

    try:
        return describe_mismatch(output_and_gradients(uses_kernels=True), output_and_gradients(uses_kernels=False))
    except Exception as error:  # Another package's kernels fail in their own ways.
        return first_line(error)


@contextmanager
def _replaced(namespace: dict[str, Any], functions: dict[str, Any]) -> Iterator[None]:
    """Within this context, the code whose globals are `namespace` calls `functions` in place of its own."""
    originals = {name: namespace[name] for name in functions}
    namespace.update(functions)
    try:
        yield
    finally:
        namespace.update(originals)


def _globals_of_class(instance: Any) -> dict[str, Any]:
    """Returns the globals of the Python module that defines the class of `instance`."""
    return vars(sys.modules[type(instance).__module__])
