"""Keys and values for a batch of any model that is being decoded. Each row is whole, and aligned at its end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

DECODE_ATTENTION = "raylrl_decode"

Past = list[tuple[Tensor, Tensor]]  # One sequence: for each layer, keys and values of [key heads, tokens, dim].


class _Layer(DynamicLayer):
    """Writes into room set aside beforehand. Growing by concatenation would copy the whole cache for each token."""

    def __init__(self, pasts: Sequence[tuple[Tensor, Tensor]], room: int) -> None:
        super().__init__()
        length = max(keys.shape[1] for keys, _ in pasts)
        self._buffers = [it.new_empty(len(pasts), it.shape[0], length + room, it.shape[2]) for it in pasts[0]]
        for row, past in enumerate(pasts):
            for buffer, states in zip(self._buffers, past, strict=True):
                buffer[row, :, : length - states.shape[1]] = 0  # Masked, but a stray NaN would still spread.
                buffer[row, :, length - states.shape[1] : length] = states
        self.dtype, self.device, self.is_initialized = pasts[0][0].dtype, pasts[0][0].device, True
        self._show(len(pasts), length)

    def _show(self, rows: int, length: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self._buffers)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._show(len(keys), self.keys.shape[2] + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values

    def drop(self, row: int) -> None:
        self.keys[row], self.values[row] = self.keys[-1], self.values[-1]
        self._show(len(self.keys) - 1, self.keys.shape[2])


class BatchCache:
    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._lengths: list[int] = []

    def add(self, groups: Sequence[tuple[Past, int]], room: int) -> None:
        """`groups` has each prompt's cache and number of rows. `room` is how many tokens any row may still get."""
        pasts = [
            [(layer.keys[row, :, -length:], layer.values[row, :, -length:]) for layer in self._layers]
            for row, length in enumerate(self._lengths)
        ]
        pasts += [past for past, rows in groups for _ in range(rows)]
        self._layers = [_Layer(layer, room) for layer in zip(*pasts, strict=True)]
        self._lengths = [past[0][0].shape[1] for past in pasts]

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """The model's arguments for one more token in each row. positions: [rows, 1]."""
        width, self._lengths = self._layers[0].keys.shape[2] + 1, [it + 1 for it in self._lengths]
        mask = torch.arange(width, device=positions.device) >= width - 1 - positions
        return {"attention_mask": mask, "past_key_values": Cache(layers=self._layers), "use_cache": True}

    def drop(self, row: int) -> None:
        """The last row takes the dropped one's place."""
        for layer in self._layers:
            layer.drop(row)
        self._lengths[row] = self._lengths[-1]
        self._lengths.pop()


def _decode_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """SDPA, but when decoding, heads that share keys pose as one head's several queries, so no key is copied."""
    rows, heads, queries, dim = query.shape
    if queries > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, dim)
    output = scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(DECODE_ATTENTION, _decode_attention)
AttentionMaskInterface.register(DECODE_ATTENTION, sdpa_mask)
