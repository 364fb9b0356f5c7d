"""`TokenSequence`: sampled token ids, together with named arrays that have a value for each token.

This record is how per-token data gets from an engine (which samples) to the loss:

    Completion.tokens -> Reply.tokens -> Example.trained_sequence -> MicroBatch.tokens
    (the engine's)       (the task's)    (sent to the learner)       (several examples, packed)

The code along that path cuts, joins and packs whatever arrays it finds, without knowing their names. So to add an
array, write it in an engine, as in `tokens.append(token_id, version, {"my_array": value})`, and read it in a loss, as
`micro_batch.tokens.arrays["my_array"]`. A user's loss reads it as `token_arrays["my_array"]`.

An array holds numbers or booleans. Its first dimension is the tokens, and it may have more: the experts that each token
was routed to could be integers of the shape [tokens, layers, experts per token]. Arrays cover the sampled tokens only,
and not a prompt or a tool's result. They are not written to the sample files.

Some turns of a dialogue, or some examples of a batch, may lack an array that others have. Their tokens then get a
*blank*: NaN in an array of floats, -1 in an array of integers (the largest value, if they are unsigned), and False in
an array of booleans. A loss that reads such an array has to mask the blanks.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

TokenValues = Any
"""A value for each token. It is a list or a NumPy array until it reaches the learner, and a tensor from there on."""

# The names of the arrays that raylrl itself writes. A new array needs no entry here.

SAMPLER_LOGPROBS = "sampler_logprobs"
"""The log-prob of each token under the distribution that the engine drew it from."""
TEACHER_LOGPROBS = "teacher_logprobs"
"""In distillation, the teacher's log-prob of each token."""
TEACHER_ADVANTAGES = "teacher_advantages"
"""In distillation, what is added to each token's advantage."""
ADVANTAGES = "advantages"
"""Each token's advantage."""
OLD_LOGPROBS = "old_logprobs"
"""The learner's log-prob of each token before the step's first update."""
OLD_VALUES = "old_values"
"""Under PPO, the value head's prediction for each token before the step's first update."""
RETURNS = "returns"
"""Under PPO, the target that the value head is trained towards."""
REFERENCE_LOGPROBS = "reference_logprobs"
"""The log-prob of each token under the reference model of the KL penalty."""
IS_CUT_OFF = "is_cut_off"
"""True for each token that top-k or top-p excludes when they are applied to the learner's own logits."""


@dataclass(slots=True)
class TokenSequence:
    """Token ids, and named arrays with a value for each of those tokens."""

    ids: TokenValues = field(default_factory=list)
    arrays: dict[str, TokenValues] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)
    """The weight versions that sampled the tokens, oldest first. Version v has had v RL steps."""
    version_starts: list[int] = field(default_factory=list)
    """For each of `versions`, the index of the first token that it sampled.

    Most replies have one version, so this takes far less room than an array with a version for each token.
    """

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Has pickle store just the constructor's arguments, which is smaller and quicker than named attributes."""
        return TokenSequence, (self.ids, self.arrays, self.versions, self.version_starts)

    def append(self, token_id: int, version: int, values: Mapping[str, Any]) -> None:
        """Adds one token that the weights of `version` sampled. `values` has the token's value for each array."""
        if version not in self.versions:
            self.versions.append(version)
            self.version_starts.append(len(self.ids))
        self.ids.append(token_id)
        for name, value in values.items():
            self.arrays.setdefault(name, []).append(value)

    def copy(self) -> TokenSequence:
        """Returns a shallow copy. Adding or replacing one of the copy's arrays leaves this sequence as it is."""
        return TokenSequence(self.ids, dict(self.arrays), self.versions, self.version_starts)

    def first(self, count: int) -> TokenSequence:
        """Returns the first `count` tokens, with their part of every array."""
        version_count = bisect_left(self.version_starts, count)  # These versions began before the cut.
        return TokenSequence(
            ids=self.ids[:count],
            arrays={name: values[:count] for name, values in self.arrays.items()},
            versions=self.versions[:version_count],
            version_starts=self.version_starts[:version_count],
        )

    def numpy_arrays(self) -> dict[str, np.ndarray]:
        """Returns the named arrays as NumPy arrays. Raises ValueError if an array has the wrong length.

        A list of Python floats becomes float32. A NumPy array keeps its dtype. An empty list counts as no array.
        """
        import numpy as np

        arrays = {}
        for name, values in self.arrays.items():
            if isinstance(values, list) and not values:
                continue
            if len(values) != len(self.ids):
                raise ValueError(f"the array {name} has {len(values)} values, but there are {len(self.ids)} tokens")
            if isinstance(values, list) and type(values[0]) is float:
                array = np.array(values, np.float32)  # This is the usual case, and naming the dtype is quicker.
            else:
                array = np.asarray(values)
            if isinstance(values, list) and array.dtype == np.float64:
                array = array.astype(np.float32)
            arrays[name] = array
        return arrays


def join_arrays(
    parts: Sequence[TokenSequence], blanks: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Returns the named arrays for the tokens of all `parts`, one part after another.

    The result has every array that any part has, and also every array that `blanks` names. A part that lacks an array
    gets that array's entry in `blanks` for each of its tokens, or else the usual blank for the array's dtype.
    """
    import numpy as np

    arrays_by_part = [part.numpy_arrays() for part in parts]
    if len(parts) == 1 and not blanks:  # Most replies have one turn.
        return arrays_by_part[0]
    all_blanks = blanks_for(arrays_by_part)
    if blanks:
        all_blanks.update(blanks)

    joined = {}
    for name, blank in all_blanks.items():
        pieces = []
        for part, arrays in zip(parts, arrays_by_part, strict=True):
            if name in arrays:
                pieces.append(arrays[name])
            else:
                pieces.append(np.broadcast_to(blank, (len(part.ids), *blank.shape)))
        joined[name] = np.concatenate(pieces)
    return joined


def blanks_for(named_arrays: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Returns, for each name in any of `named_arrays`, the value that stands in for one token that lacks the array."""
    blanks = {}
    for arrays in named_arrays:
        for name, array in arrays.items():
            if name not in blanks:
                blanks[name] = _blank_like(array)
    return blanks


def _blank_like(array: np.ndarray) -> np.ndarray:
    """Returns one token's blank, with the dtype of `array` and the shape of one of its entries."""
    import numpy as np

    entry_shape = array.shape[1:]
    if array.dtype == np.bool_:
        return np.full(entry_shape, False)
    if np.issubdtype(array.dtype, np.integer):
        return np.full(entry_shape, -1).astype(array.dtype)  # An unsigned dtype wraps -1 round to its largest value.
    return np.full(entry_shape, np.nan, array.dtype)
