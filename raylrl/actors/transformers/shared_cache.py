"""A KV cache for decoding, in which each prompt's keys and values are stored and read once for all of its samples.

A *group* is the samples of one prompt, and a *row* is one sample, whose sampled tokens are its *reply*. Prompts are
stored by group and replies by row, and each row attends to its group's prompt and to its own reply.

transformers' own cache cannot do that, so this file registers an attention function, `SHARED_ATTENTION`. The model
passes the keyword argument `shared` on to that function, which leaves the work to the object's `attend`: a `Prompt`
during a prefill, and the `SharedCache` during a step. Only the recurrent layers of a hybrid model still use a
transformers cache, here called their *states*.

`AttentionScoring` holds a layer's options for attention: its scale, sliding window, softcap and sinks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from raylrl.actors.transformers.prefix_cache import KeysAndValuesByLayer, PrefixCache
from raylrl.models.architecture import RECURRENT_LAYERS
from raylrl.models.causal_attention import AttentionScoring, causal_attention, pad_value_to_key_width

SHARED_ATTENTION = "raylrl_shared"
# The tensors for replies grow by this many tokens at a time. The number is small because every step attends over all
# of their room, even the part that is not filled yet.
ROOM_TOKENS = 32
# Stored keys and values have the shape [2 (keys and values), groups or rows, key heads, tokens, dim].
BATCH_DIM = 1
TOKEN_DIM = 3


@dataclass
class Prompt:
    """One prompt that is going, or has gone, through the model."""

    ids: list[int]
    states: Any
    """The recurrent layers' states, as a transformers cache. None if the model has no such layer."""
    layers: KeysAndValuesByLayer = field(default_factory=dict)
    """The keys and values so far, by attention module."""
    cached_tokens: int = 0
    """How many of its tokens came from the prefix cache."""

    def attend(self, layer: Any, query: Tensor, key_and_value: Tensor, scoring: AttentionScoring) -> Tensor:
        """Stores the new tokens' keys and values, and returns the new tokens' causal attention.

        query: [1, heads, new tokens, dim]; key_and_value: [2, 1, key heads, new tokens, dim].
        Returns [1, new tokens, heads, dim].
        """
        if layer in self.layers:
            key_and_value = torch.cat([self.layers[layer], key_and_value], dim=TOKEN_DIM)
        self.layers[layer] = key_and_value
        key, value = key_and_value
        return causal_attention(_tokens_first(query), _tokens_first(key), _tokens_first(value), scoring)[None]


class SharedCache:
    """Runs the model for the decoder, on one batch that holds every running sample."""

    def __init__(self, model: Any, prefixes: PrefixCache) -> None:
        self._model = model
        self._prefixes = prefixes
        # Keys and values by attention module, padded with zeros. `_replies` may have spare rows and tokens at its ends.
        self._prompts: dict[Any, Tensor] = {}
        self._replies: dict[Any, Tensor] = {}
        self._states = self._new_states()
        self._prompt_lengths: list[int] = []  # By group.
        self._group_of_row: list[int] = []
        self._reply_lengths: list[int] = []  # By row, the reply's tokens that have been through the model.
        self._has_row_indices = False  # Whether `_build_row_indices` has run since the rows last changed.

    def prefill(self, ids: list[int]) -> tuple[Tensor, Prompt]:
        """Runs a prompt. Returns the next token's logits, [1, vocabulary], and the `Prompt` to pass to `add_rows`.

        A prefix that is in the prefix cache, such as a system message or earlier turns, is not computed again. A
        recurrent state cannot be rewound to a prefix, so nothing is cached for a model with recurrent layers.
        """
        cached_count, layers = self._prefixes.longest_prefix(ids[:-1])  # The last token must run, for its logits.
        prompt = Prompt(ids, self._new_states(), layers, cached_count)
        tokens = torch.tensor([ids[cached_count:]], device=self._model.device)
        positions = torch.arange(cached_count, len(ids), device=tokens.device)[None]
        logits = self._run(tokens, positions, prompt, prompt.states)
        if self._states is None:
            self._prefixes.add(ids, prompt.layers)
        return logits, prompt

    def save_as_prefix(self, row: int, ids: list[int]) -> None:
        """Copies a row into the prefix cache. `ids` are all the row's tokens that have been through the model."""
        if self._states is not None or len(ids) > self._prefixes.max_tokens:
            return
        group = self._group_of_row[row]
        layers = {}
        for layer, prompts in self._prompts.items():
            # Each slice is [2, 1, key heads, tokens, dim], without the padding.
            prompt = prompts[:, group, None, :, : self._prompt_lengths[group]]
            reply = self._replies[layer][:, row, None, :, : self._reply_lengths[row]]
            layers[layer] = torch.cat([prompt, reply], dim=TOKEN_DIM)
        self._prefixes.add(ids, layers)

    def add_rows(self, groups: Sequence[tuple[Prompt, int]]) -> None:
        """Appends rows to the batch. `groups` has each prefilled prompt, with the number of rows that it gets."""
        if groups:
            self._add_keys_and_values(groups)
            if self._states is not None:
                self._add_states(groups)
        for prompt, row_count in groups:
            group = len(self._prompt_lengths)
            self._prompt_lengths.append(len(prompt.ids))
            self._group_of_row += [group] * row_count
            self._reply_lengths += [0] * row_count
        self._has_row_indices = False

    def _add_keys_and_values(self, groups: Sequence[tuple[Prompt, int]]) -> None:
        old_row_count = len(self._group_of_row)
        new_row_count = sum(row_count for _, row_count in groups)
        new_prompts = [prompt for prompt, _ in groups]
        for layer in list(new_prompts[0].layers):
            # The prompts give up each layer as it is copied, so that memory never holds the batch twice.
            prompt_parts = [prompt.layers.pop(layer) for prompt in new_prompts]
            # The new rows have no tokens yet: [2, new rows, key heads, 0, dim].
            empty_replies = prompt_parts[0][..., :0, :].expand(-1, new_row_count, -1, -1, -1)
            reply_parts = [empty_replies]
            if self._prompt_lengths:  # The batch has groups already, and they stay first.
                prompt_parts.insert(0, self._prompts[layer])
                reply_parts.insert(0, self._replies[layer][:, :old_row_count])
            self._prompts[layer] = _concatenate_padded(prompt_parts)
            self._replies[layer] = _concatenate_padded(reply_parts)

    def _add_states(self, groups: Sequence[tuple[Prompt, int]]) -> None:
        """Gives each new row a copy of its prompt's recurrent states."""
        caches = [self._states] if self._group_of_row else []
        for prompt, row_count in groups:
            caches += [prompt.states] * row_count
        # The first cache becomes the batch's, and each of the others adds one row to every tensor in it.
        locations_by_cache = [_state_locations(cache) for cache in caches]
        for locations_of_one_tensor in zip(*locations_by_cache, strict=True):
            (table, key), *locations_of_new_rows = locations_of_one_tensor
            new_rows = [row_table[row_key][:1] for row_table, row_key in locations_of_new_rows]
            table[key] = torch.cat([table[key], *new_rows])
        self._states = caches[0]

    def drop_row(self, row: int) -> None:
        """Removes a row. The last row takes its place."""
        last_row = len(self._group_of_row) - 1
        for replies in self._replies.values():
            replies[:, row] = replies[:, last_row]
        for table, key in _state_locations(self._states):
            table[key][row] = table[key][last_row]
            table[key] = table[key][:last_row]
        for values_by_row in (self._group_of_row, self._reply_lengths):
            values_by_row[row] = values_by_row[-1]
            values_by_row.pop()
        self._has_row_indices = False

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Runs one more token of each row. tokens and positions: [rows, 1]. Returns the logits, [rows, vocabulary]."""
        if not self._has_row_indices:
            self._build_row_indices()
        row_count = len(self._group_of_row)
        needed_room = max(self._reply_lengths) + 1
        for layer, replies in self._replies.items():
            spare_room = replies.shape[TOKEN_DIM] - needed_room
            # Resize if there is too little room, or too much because the longest reply has left the batch.
            if not 0 <= spare_room < ROOM_TOKENS:
                in_use = replies[:, :row_count, :, :needed_room]
                self._replies[layer] = _concatenate_padded([in_use], min_tokens=needed_room + ROOM_TOKENS - 1)

        # `attend` reads these two for every layer of this step.
        self._new_token_indices = positions.new_tensor(self._reply_lengths)  # [rows]: the index within each reply.
        self._mask_by_window: dict[int | None, Tensor] = {}
        self._reply_lengths = [length + 1 for length in self._reply_lengths]
        return self._run(tokens, positions, self, self._states)

    def attend(self, layer: Any, query: Tensor, key_and_value: Tensor, scoring: AttentionScoring) -> Tensor:
        """Stores each row's new key and value, and returns its attention over its prompt and its reply.

        query: [rows, heads, 1, dim]; key_and_value: [2, rows, key heads, 1, dim]. Returns [rows, 1, heads, dim].
        """
        prompt_keys, prompt_values = self._prompts[layer]  # Each is [groups, key heads, prompt tokens, dim].
        reply_keys, reply_values = self._replies[layer][:, : len(query)]
        rows, key_heads, reply_room, dim = reply_keys.shape
        prompt_tokens = prompt_keys.shape[2]
        new_keys, new_values = key_and_value[:, :, :, 0]  # Each is [rows, key heads, dim].
        reply_keys[self._row_numbers, :, self._new_token_indices] = new_keys
        reply_values[self._row_numbers, :, self._new_token_indices] = new_values

        if scoring.window not in self._mask_by_window:
            mask = self._attention_mask(prompt_tokens, reply_room, scoring.window)
            self._mask_by_window[scoring.window] = mask.to(query.dtype)
        # The heads that share a key head are treated as several queries of that one head, so that no key is copied.
        queries = query.reshape(rows, key_heads, -1, dim) * scoring.scale
        scores = torch.cat([self._matmul_with_own_prompt(queries, prompt_keys.mT), queries @ reply_keys.mT], dim=-1)
        weights = scoring.weights(scores, self._mask_by_window[scoring.window])  # The softmax over all keys.
        output = self._matmul_with_own_prompt(weights[..., :prompt_tokens], prompt_values)
        output.add_(weights[..., prompt_tokens:] @ reply_values)
        return output.view(rows, 1, query.shape[1], -1)

    def _attention_mask(self, prompt_tokens: int, reply_room: int, window: int | None) -> Tensor:
        """Returns [rows, 1, 1, prompt tokens + reply room]: -inf for padding and outside the window, else 0."""
        prompt_lengths = self._prompt_length_of_row[:, None]
        new_token_indices = self._new_token_indices[:, None]
        prompt_indices = torch.arange(prompt_tokens, device=new_token_indices.device)
        reply_indices = torch.arange(reply_room, device=new_token_indices.device)
        # A key's age is how many tokens before the query it lies. Padding gets a negative age.
        prompt_ages = prompt_lengths + new_token_indices - prompt_indices
        prompt_ages = prompt_ages.masked_fill(prompt_indices >= prompt_lengths, -1)
        reply_ages = new_token_indices - reply_indices
        ages = torch.cat([prompt_ages, reply_ages], dim=1)
        is_hidden = (ages < 0) | (ages >= (window or torch.inf))
        return torch.where(is_hidden, -torch.inf, 0.0)[:, None, None]

    def _matmul_with_own_prompt(self, by_row: Tensor, by_group: Tensor) -> Tensor:
        """Returns each row's matrices times those of its group, with one product for all the rows of a group.

        by_row: [rows, key heads, queries, a]; by_group: [groups, key heads, a, b].
        Returns [rows, key heads, queries, b].
        """
        groups, width = self._grid.shape  # `_build_row_indices` describes the grid.
        _, key_heads, _, inner_size = by_row.shape
        in_grid = by_row.index_select(0, self._grid.flatten()).unflatten(0, (groups, width))
        stacked = in_grid.transpose(1, 2).reshape(groups, key_heads, -1, inner_size)  # [.., width * queries, a]
        products = (stacked @ by_group).unflatten(2, (width, -1))  # [groups, key heads, width, queries, b]
        by_cell = products.transpose(1, 2).flatten(0, 1)  # [groups * width, key heads, queries, b]
        return by_cell.index_select(0, self._cell_of_row)

    def _build_row_indices(self) -> None:
        """Makes the index tensors that `attend` needs for the present rows.

        `_grid` is [groups, width], with the numbers of each group's rows on one line. A smaller group fills its line by
        repeating its first row. If the rows' groups are [0, 1, 0], the grid is [[0, 2], [1, 1]], and `_cell_of_row`,
        which is each row's index in the flattened grid, is [0, 2, 1].
        """
        self._forget_unused_prompts()
        rows_by_group: list[list[int]] = [[] for _ in self._prompt_lengths]
        for row, group in enumerate(self._group_of_row):
            rows_by_group[group].append(row)
        width = max(len(rows) for rows in rows_by_group)
        grid = []
        for rows in rows_by_group:
            filler = [rows[0]] * (width - len(rows))
            grid.append(rows + filler)
        cells = []
        for row, group in enumerate(self._group_of_row):
            column = rows_by_group[group].index(row)
            cells.append(group * width + column)
        prompt_lengths = [self._prompt_lengths[group] for group in self._group_of_row]

        self._row_numbers = torch.arange(len(self._group_of_row), device=self._model.device)
        self._grid = self._row_numbers.new_tensor(grid)
        self._cell_of_row = self._row_numbers.new_tensor(cells)
        self._prompt_length_of_row = self._row_numbers.new_tensor(prompt_lengths)
        self._has_row_indices = True

    def _forget_unused_prompts(self) -> None:
        """Drops the prompts whose rows have all finished, and numbers the remaining groups from 0 again."""
        used_groups = sorted(set(self._group_of_row))
        if len(used_groups) == len(self._prompt_lengths):
            return
        self._prompt_lengths = [self._prompt_lengths[group] for group in used_groups]
        longest = max(self._prompt_lengths)
        self._prompts = {layer: prompts[..., :longest, :][:, used_groups] for layer, prompts in self._prompts.items()}
        self._group_of_row = [used_groups.index(group) for group in self._group_of_row]

    def _run(self, tokens: Tensor, positions: Tensor, shared: "Prompt | SharedCache", states: Any) -> Tensor:
        """Runs the model, with `shared` doing its attention. Returns the last position's logits, [rows, vocabulary]."""
        output = self._model(
            input_ids=tokens,
            position_ids=positions,
            logits_to_keep=1,
            shared=shared,
            past_key_values=states,
            use_cache=states is not None,
        )
        return output.logits[:, -1]

    def _new_states(self) -> Any:
        """Returns an empty transformers cache for the model's recurrent layers alone, or None if it has none."""
        layer_types = getattr(self._model.config.get_text_config(), "layer_types", None) or ()
        if RECURRENT_LAYERS.isdisjoint(layer_types):
            return None
        states = DynamicCache(config=self._model.config)
        for index, layer in enumerate(states.layers):
            if not isinstance(layer, LinearAttentionLayer):
                states.layers[index] = _EmptyCacheLayer()
        return states


class _EmptyCacheLayer(DynamicLayer):
    """Fills an attention layer's place in a hybrid model's cache. That layer's keys and values are in `SharedCache`."""

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _state_locations(states: Any) -> list[tuple[dict[int, Tensor], int]]:
    """Returns where each recurrent tensor, [rows, ...], is stored in a transformers cache. None has no tensors.

    A location is a dictionary and a key, so that the caller can replace the tensor with `table[key] = ...`.
    """
    if states is None:
        return []
    locations = []
    for layer in states.layers:
        if isinstance(layer, LinearAttentionLayer):
            for table in (layer.conv_states, layer.recurrent_states):
                locations += [(table, key) for key, tensor in table.items() if tensor is not None]
    return locations


def _tokens_first(tensor: Tensor) -> Tensor:
    """Turns [1, heads, tokens, dim] into [tokens, heads, dim]."""
    return tensor[0].transpose(0, 1)


def _concatenate_padded(parts: Sequence[Tensor], min_tokens: int = 0) -> Tensor:
    """Concatenates keys and values along their groups or rows, padded to the longest part or to `min_tokens`."""
    _, _, key_heads, _, dim = parts[0].shape
    sizes = [part.shape[BATCH_DIM] for part in parts]
    longest = max(part.shape[TOKEN_DIM] for part in parts)
    joined = parts[0].new_zeros(2, sum(sizes), key_heads, max(longest, min_tokens), dim)
    for destination, part in zip(joined.split(sizes, dim=BATCH_DIM), parts, strict=True):
        destination[..., : part.shape[TOKEN_DIM], :] = part
    return joined


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It returns the output, and None for the attention weights.

    Without the option `shared`, as in a plain forward pass, it attends within one sequence and caches nothing.
    """
    shared = options.get("shared") or Prompt(ids=[], states=None)
    # Some models' values are narrower than their keys. They are padded to be stored together, and cut again after.
    key_and_value = torch.stack([key, pad_value_to_key_width(key, value)])
    output = shared.attend(module, query, key_and_value, AttentionScoring.of(query, options))
    return output[..., : value.shape[-1]], None


AttentionInterface.register(SHARED_ATTENTION, _attention)
