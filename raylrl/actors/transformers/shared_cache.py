"""Keys and values for a batch that is being decoded. A group's prompt is stored, and read, once for all of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from raylrl.actors.transformers.prefix_cache import Layers, PrefixCache
from raylrl.models.architecture import RECURRENT_LAYERS
from raylrl.models.causal_attention import Scoring, as_wide_as, causal_attention

SHARED_ATTENTION = "raylrl_shared"
ROOM_TOKENS = 32  # Replies' room is set aside in such steps, as every token reads all of it.


@dataclass
class Prompt:
    """One prompt that has been through the model."""

    ids: list[int]
    states: Any
    """The recurrent layers' states, as a transformers cache. None if the model has no such layer."""
    layers: Layers = field(default_factory=dict)
    cached_tokens: int = 0
    """How many of its tokens had been computed before."""

    def attend(self, layer: Any, query: Tensor, key_and_value: Tensor, scoring: Scoring) -> Tensor:
        if layer in self.layers:
            key_and_value = torch.cat([self.layers[layer], key_and_value], dim=3)
        self.layers[layer] = key_and_value
        q, k, v = (it[0].transpose(0, 1) for it in (query, *key_and_value))
        return causal_attention(q, k, v, scoring)[None]


class SharedCache:
    """Each layer's tensors are [keys and values, groups or rows, key heads, tokens, dim], padded with zeros."""

    def __init__(self, model: Any, prefixes: PrefixCache) -> None:
        self._model, self._prefixes = model, prefixes
        self._prompts: dict[Any, Tensor] = {}
        self._replies: dict[Any, Tensor] = {}
        self._states = self._new_states()
        self._prompt_lengths: list[int] = []
        self._groups: list[int] = []  # The group of each row.
        self._lengths: list[int] = []  # The tokens in each row's reply.
        self._is_arranged = False

    def prefill(self, ids: list[int]) -> tuple[Tensor, Prompt]:
        """The next token's logits, [1, vocabulary], and what `add` needs of this prompt.

        What the prefix cache has of it, such as a system prompt or earlier turns, is not computed again. A recurrent
        state cannot be rewound, so nothing is cached for a model that has one.
        """
        cached, layers = self._prefixes.longest_prefix(ids[:-1])
        prompt = Prompt(ids, self._new_states(), layers, cached)
        tokens = torch.tensor([ids[cached:]], device=self._model.device)
        logits = self._run(tokens, torch.arange(cached, len(ids), device=tokens.device)[None], prompt, prompt.states)
        if self._states is None:
            self._prefixes.add(ids, prompt.layers)
        return logits, prompt

    def keep(self, row: int, ids: list[int]) -> None:
        """Copies a row into the prefix cache. `ids` are all its tokens that have been through the model."""
        if self._states is not None or len(ids) > self._prefixes.max_tokens:
            return
        group, layers = self._groups[row], {}
        for layer, prompts in self._prompts.items():
            prompt = prompts[:, group, None, :, : self._prompt_lengths[group]]
            layers[layer] = torch.cat([prompt, self._replies[layer][:, row, None, :, : self._lengths[row]]], dim=3)
        self._prefixes.add(ids, layers)

    def add(self, groups: Sequence[tuple[Prompt, int]]) -> None:
        """`groups` has each prompt and its number of rows, which come after the present ones."""
        present = len(self._groups)
        rows = [len(self._prompt_lengths) + group for group, (_, count) in enumerate(groups) for _ in range(count)]
        for layer in list(groups[0][0].layers) if groups else ():
            # The prompts give up each layer as it is copied, so that memory never holds the batch twice.
            prompts = [prompt.layers.pop(layer) for prompt, _ in groups]
            replies = [prompts[0][..., :0, :].expand(-1, len(rows), -1, -1, -1)]
            if self._prompt_lengths:
                prompts, replies = [self._prompts[layer], *prompts], [self._replies[layer][:, :present], *replies]
            self._prompts[layer], self._replies[layer] = _joined(prompts), _joined(replies)
        if groups and self._states is not None:
            by_row = [prompt.states for prompt, count in groups for _ in range(count)]
            parts = [self._states] * bool(present) + by_row
            for (states, key), *others in zip(*map(_state_slots, parts), strict=True):
                states[key] = torch.cat([states[key], *(its[its_key][:1] for its, its_key in others)])
            self._states = parts[0]
        self._prompt_lengths += [len(prompt.ids) for prompt, _ in groups]
        self._groups, self._lengths, self._is_arranged = self._groups + rows, self._lengths + [0] * len(rows), False

    def drop(self, row: int) -> None:
        """The last row takes the dropped one's place."""
        last = len(self._groups) - 1
        for replies in self._replies.values():
            replies[:, row] = replies[:, last]
        for states, key in _state_slots(self._states):
            states[key][row] = states[key][last]
            states[key] = states[key][:last]
        for by_row in (self._groups, self._lengths):
            by_row[row] = by_row[-1]
            by_row.pop()
        self._is_arranged = False

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens and positions: [rows, 1]; returns [rows, vocabulary]."""
        rows, needed = len(self._groups), max(self._lengths) + 1
        if not self._is_arranged:
            self._arrange()
        for layer, replies in self._replies.items():
            if not needed <= replies.shape[3] < needed + ROOM_TOKENS:
                self._replies[layer] = _joined([replies[:, :rows, :, :needed]], at_least=needed + ROOM_TOKENS - 1)
        self._ends, self._masks = positions.new_tensor(self._lengths), dict[int | None, Tensor]()
        self._lengths = [it + 1 for it in self._lengths]
        return self._run(tokens, positions, self, self._states)

    def attend(self, layer: Any, query: Tensor, key_and_value: Tensor, scoring: Scoring) -> Tensor:
        """query: [rows, heads, 1, dim]; key_and_value: [2, rows, key heads, 1, dim]. Returns [rows, 1, heads, dim]."""
        (prompt_keys, prompt_values), (keys, values) = self._prompts[layer], self._replies[layer][:, : len(query)]
        (rows, key_heads, room, dim), prompt_tokens = keys.shape, prompt_keys.shape[2]
        keys[self._rows, :, self._ends], values[self._rows, :, self._ends] = key_and_value[:, :, :, 0]
        if scoring.window not in self._masks:
            self._masks[scoring.window] = self._mask(prompt_tokens, room, scoring.window).to(query.dtype)
        # Heads that share keys pose as one head's several queries, so no key is copied.
        grouped = query.reshape(rows, key_heads, -1, dim) * scoring.scale
        scores = torch.cat([self._times_prompts(grouped, prompt_keys.mT), grouped @ keys.mT], dim=-1)
        weights = scoring.weights(scores, self._masks[scoring.window])
        output = self._times_prompts(weights[..., :prompt_tokens], prompt_values)
        return output.add_(weights[..., prompt_tokens:] @ values).view(rows, 1, query.shape[1], -1)

    def _mask(self, prompt_tokens: int, room: int, window: int | None) -> Tensor:
        """[rows, 1, 1, keys]: -inf for padding, and for keys outside the window."""
        lengths, ends = self._own_prompt_lengths[:, None], self._ends[:, None]
        in_prompt, in_reply = (torch.arange(it, device=ends.device) for it in (prompt_tokens, room))
        ages = torch.cat([(lengths + ends - in_prompt).masked_fill(in_prompt >= lengths, -1), ends - in_reply], dim=1)
        return torch.where((ages < 0) | (ages >= (window or torch.inf)), -torch.inf, 0.0)[:, None, None]

    def _run(self, tokens: Tensor, positions: Tensor, shared: "Prompt | SharedCache", states: Any) -> Tensor:
        caches = {"shared": shared, "past_key_values": states, "use_cache": states is not None}
        return self._model(input_ids=tokens, position_ids=positions, logits_to_keep=1, **caches).logits[:, -1]

    def _new_states(self) -> Any:
        if RECURRENT_LAYERS.isdisjoint(getattr(self._model.config.get_text_config(), "layer_types", None) or ()):
            return None
        states = DynamicCache(config=self._model.config)
        states.layers = [it if isinstance(it, LinearAttentionLayer) else _KeepsNothing() for it in states.layers]
        return states

    def _times_prompts(self, by_row: Tensor, by_group: Tensor) -> Tensor:
        """[rows, key heads, queries, a] by [groups, key heads, a, b]. A group's rows make one product."""
        (groups, width), heads = self._members.shape, by_row.shape[1]
        members = by_row.index_select(0, self._members.flatten()).unflatten(0, (groups, width)).transpose(1, 2)
        products = members.reshape(groups, heads, -1, by_row.shape[3]) @ by_group
        return products.unflatten(2, (width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seats)

    def _arrange(self) -> None:
        """Forgets the prompts that no row has any more, and seats the rows in a grid with a line for each group."""
        kept = sorted(set(self._groups))
        if len(kept) < len(self._prompt_lengths):
            self._prompt_lengths = [self._prompt_lengths[it] for it in kept]
            longest = max(self._prompt_lengths)
            self._prompts = {layer: it[..., :longest, :][:, kept] for layer, it in self._prompts.items()}
            self._groups = [kept.index(it) for it in self._groups]
        members: list[list[int]] = [[] for _ in kept]
        for row, group in enumerate(self._groups):
            members[group].append(row)
        width, self._rows = max(map(len, members)), torch.arange(len(self._groups), device=self._model.device)
        self._members = self._rows.new_tensor([it + it[:1] * (width - len(it)) for it in members])
        self._seats = self._rows.new_tensor(
            [it * width + members[it].index(row) for row, it in enumerate(self._groups)]
        )
        self._own_prompt_lengths = self._rows.new_tensor([self._prompt_lengths[it] for it in self._groups])
        self._is_arranged = True


class _KeepsNothing(DynamicLayer):
    """An attention layer's place in a hybrid's cache. Its keys and values are in the `SharedCache`."""

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _state_slots(states: Any) -> list[tuple[dict[int, Tensor], int]]:
    """Where a transformers cache holds each recurrent tensor. Those are [rows, ...]."""
    layers = [] if states is None else [it for it in states.layers if isinstance(it, LinearAttentionLayer)]
    tables = [table for it in layers for table in (it.conv_states, it.recurrent_states)]
    return [(table, key) for table in tables for key, it in table.items() if it is not None]


def _joined(parts: Sequence[Tensor], at_least: int = 0) -> Tensor:
    """Concatenates along the groups or rows, padding the tokens to the longest part, or to `at_least`."""
    _, _, heads, _, dim = parts[0].shape
    counts, tokens = [it.shape[1] for it in parts], max(at_least, *(it.shape[3] for it in parts))
    whole = parts[0].new_zeros(2, sum(counts), heads, tokens, dim)
    for place, part in zip(whole.split(counts, dim=1), parts, strict=True):
        place[..., : part.shape[3], :] = part
    return whole


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Without a `shared` cache, it is a pass over one whole sequence."""
    shared = options.get("shared") or Prompt([], None)
    output = shared.attend(module, query, torch.stack([key, as_wide_as(key, value)]), Scoring.of(query, options))
    return output[..., : value.shape[-1]], None


AttentionInterface.register(SHARED_ATTENTION, _attention)
