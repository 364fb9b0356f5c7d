"""Keys and values for a batch that is being decoded. A group's prompt is stored, and read, once for all of its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from raylrl.actors.transformers.kv_cache import Past
from raylrl.models.causal_attention import causal_attention

SHARED_ATTENTION = "raylrl_shared"
ROOM_TOKENS = 32  # Replies' room is set aside in such steps, as every token reads all of it.


class SharedCache:
    """Its tensors are [layers, keys and values, groups or rows, key heads, tokens, dim], padded with zeros."""

    def __init__(self) -> None:
        self._prompts = self._replies = torch.empty(0)
        self._prompt_lengths: list[int] = []
        self._groups: list[int] = []  # The group of each row.
        self._lengths: list[int] = []  # The tokens in each row's reply.
        self._is_arranged = False

    def add(self, groups: Sequence[tuple[Past, int]], room: int) -> None:
        """`groups` has each prompt's cache and number of rows. They come after the present rows."""
        prompts = [torch.stack([torch.stack(layer) for layer in past])[:, :, None] for past, _ in groups]
        rows = [len(self._prompt_lengths) + group for group, (_, count) in enumerate(groups) for _ in range(count)]
        replies = prompts[0][..., :0, :].expand(-1, -1, len(rows), -1, -1, -1)
        if self._groups:
            self._prompts = _joined([self._prompts, *prompts])
            self._replies = _joined([self._replies[:, :, : len(self._groups)], replies])
        else:
            self._prompts, self._replies = _joined(prompts), replies
        self._prompt_lengths += [it.shape[4] for it in prompts]
        self._groups, self._lengths, self._is_arranged = self._groups + rows, self._lengths + [0] * len(rows), False

    def drop(self, row: int) -> None:
        """The last row takes the dropped one's place."""
        self._replies[:, :, row] = self._replies[:, :, len(self._groups) - 1]
        for by_row in (self._groups, self._lengths):
            by_row[row] = by_row[-1]
            by_row.pop()
        self._is_arranged = False

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """The model's arguments for one more token in each row."""
        rows, needed = len(self._groups), max(self._lengths) + 1
        if not self._is_arranged:
            self._arrange()
        if not needed <= self._replies.shape[4] < needed + ROOM_TOKENS:
            self._replies = _joined([self._replies[:, :, :rows, :, :needed]], at_least=needed + ROOM_TOKENS - 1)
        self._ends = positions.new_tensor(self._lengths)
        self._lengths = [it + 1 for it in self._lengths]
        is_spare = torch.arange(self._replies.shape[4], device=positions.device) > self._ends[:, None]
        is_padding = torch.cat([self._is_prompt_padding, is_spare], dim=1)[:, None, None]
        self._mask = self._prompts.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)
        return {"use_cache": False, "shared": self}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """query: [rows, heads, 1, dim]; key and value: [rows, key heads, 1, dim]. Returns [rows, 1, heads, dim]."""
        rows, prompt_tokens = len(query), self._prompts.shape[4]
        (prompt_keys, prompt_values), (keys, values) = self._prompts[layer], self._replies[layer, :, :rows]
        keys[self._rows, :, self._ends], values[self._rows, :, self._ends] = key[:, :, 0], value[:, :, 0]
        # Heads that share keys pose as one head's several queries, so no key is copied.
        grouped = query.reshape(rows, key.shape[1], -1, query.shape[3]) * scale
        scores = torch.cat([self._times_prompts(grouped, prompt_keys.mT), grouped @ keys.mT], dim=-1)
        weights = scores.add_(self._mask).softmax(-1)
        output = self._times_prompts(weights[..., :prompt_tokens], prompt_values)
        return output.add_(weights[..., prompt_tokens:] @ values).view(rows, 1, query.shape[1], -1)

    def _times_prompts(self, by_row: Tensor, by_group: Tensor) -> Tensor:
        """[rows, key heads, queries, a] by [groups, key heads, a, b]. A group's rows make one product."""
        (groups, width), heads = self._members.shape, by_row.shape[1]
        members = by_row.index_select(0, self._members.flatten()).unflatten(0, (groups, width)).transpose(1, 2)
        products = members.reshape(groups, heads, -1, by_row.shape[3]) @ by_group
        return products.unflatten(2, (width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seats)

    def _arrange(self) -> None:
        """Forgets the prompts that no row has any more, and seats the rows in a grid with a line for each group."""
        kept, device = sorted(set(self._groups)), self._prompts.device
        if len(kept) < len(self._prompt_lengths):
            self._prompt_lengths = [self._prompt_lengths[it] for it in kept]
            self._prompts = self._prompts[..., : max(self._prompt_lengths), :][:, :, kept]
            self._groups = [kept.index(it) for it in self._groups]
        members: list[list[int]] = [[] for _ in kept]
        for row, group in enumerate(self._groups):
            members[group].append(row)
        width, self._rows = max(map(len, members)), torch.arange(len(self._groups), device=device)
        self._members = self._rows.new_tensor([it + it[:1] * (width - len(it)) for it in members])
        self._seats = self._rows.new_tensor(
            [it * width + members[it].index(row) for row, it in enumerate(self._groups)]
        )
        lengths = self._rows.new_tensor([self._prompt_lengths[it] for it in self._groups])
        self._is_prompt_padding = torch.arange(self._prompts.shape[4], device=device) >= lengths[:, None]
        self._is_arranged = True


def _joined(parts: Sequence[Tensor], at_least: int = 0) -> Tensor:
    """Concatenates along the groups or rows, padding the tokens to the longest part, or to `at_least`."""
    layers, _, _, heads, _, dim = parts[0].shape
    counts, tokens = [it.shape[2] for it in parts], max(at_least, *(it.shape[4] for it in parts))
    whole = parts[0].new_zeros(layers, 2, sum(counts), heads, tokens, dim)
    for place, part in zip(whole.split(counts, dim=2), parts, strict=True):
        place[..., : part.shape[4], :] = part
    return whole


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Without a `shared` cache, it is the prefill of one prompt."""
    if shared := options.get("shared"):
        return shared.attend(module.layer_idx, query, key, value, scaling), None
    q, k, v = (it.squeeze(0).transpose(0, 1) for it in (query, key, value))
    return causal_attention(q, k, v, scaling)[None], None


AttentionInterface.register(SHARED_ATTENTION, _attention)
