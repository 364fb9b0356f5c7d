"""How long a model's engines, or a scorer, take over one step's rows.

An engine prefills what it is given, and then decodes in rounds. A round gives one token to each sequence in its batch,
and for that reads the weights and those sequences' cache. Once the batch has drained, the longest reply goes on alone.
"""

from dataclasses import dataclass

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.memory import element_bytes, estimate_of, sequence_cache_bytes
from raylrl.sizing.roles import Role
from raylrl.sizing.speeds import Speeds
from raylrl.sizing.work import Group, attention_flops, expert_parameters, weight_flops

# One layer's small kernels in a round, however few sequences there are: replayed as a CUDA graph, or launched singly.
GRAPH_LAYER_S, EAGER_LAYER_S = 50e-6, 600e-6
ALL_REDUCE_S = 15e-6  # The latency of each of a layer's two, under tensor parallelism.
SEQUENCE_S = 20e-6  # To schedule a sequence, sample its token, and hand that on with its log-prob.


@dataclass(frozen=True)
class Engine:
    """One replica."""

    role: Role
    speeds: Speeds
    cache_bytes: float
    """On each of its GPUs."""

    def busy_s(self, group: Group, rows: float, rows_at_once: float) -> float:
        """To serve `rows` rows, if `rows_at_once` are always there to fill its batch from."""
        prefill_s = self._forward_s(rows * group.given_tokens, group.given_length / 2)
        if not group.written_tokens:
            return prefill_s
        batch = self._batch(group, rows_at_once)
        rounds = rows * group.size * group.written_tokens / batch
        return prefill_s + rounds * self._round_s(batch, group.given_length + group.written_tokens / 2)

    def tail_s(self, group: Group) -> float:
        """For the longest reply to end, after the others have."""
        rounds = group.most_written_tokens - group.written_tokens
        if not rounds:
            return 0
        return rounds * self._round_s(1, group.given_length + group.written_tokens + rounds / 2)

    def _batch(self, group: Group, rows_at_once: float) -> float:
        """The sequences in a round: as many as there are, as `max_num_seqs` admits, and as the cache holds."""
        batch = min(rows_at_once * group.size, self.role.model.sequences_at_once)
        if self.role.is_vllm:  # The transformers engine has room for its whole batch at full length.
            own_tokens = group.given_tokens / group.size + group.written_tokens
            batch = min(batch, self.cache_bytes / max(sequence_cache_bytes(self.role, own_tokens), 1))
        return max(batch, 1)

    def _round_s(self, batch: float, length: float) -> float:
        """For `batch` sequences that have `length` tokens each."""
        role, speeds = self.role, self.speeds
        weights_s = max(speeds.memory_s(self._weight_bytes_read(batch)), self._forward_s(batch, keys=0))
        cache_s = speeds.memory_s(batch * sequence_cache_bytes(role, length))
        has_graphs = role.is_vllm and not role.model.engine_kwargs.get("enforce_eager")
        layer_s = GRAPH_LAYER_S if has_graphs else EAGER_LAYER_S
        if role.width > 1:
            layer_s += 2 * ALL_REDUCE_S
        return weights_s + cache_s + speeds.delay_s(role.shape.layers * layer_s + batch * SEQUENCE_S)

    def _weight_bytes_read(self, batch: float) -> float:
        """On one GPU. Each token chooses its own experts, so a large batch leaves hardly any unread."""
        shape, architecture = self.role.shape, self.role.shape.architecture
        held = estimate_of(self.role).parts["weights"] * GB
        in_experts = expert_parameters(self.role)
        if not in_experts:
            return held
        unread_share = (1 - architecture.experts_per_token / architecture.experts_in_layer) ** batch
        return held * (1 - unread_share * in_experts / shape.parameters)

    def _forward_s(self, tokens: float, keys: float) -> float:
        """The arithmetic for `tokens` that attend to `keys` each, and the all-reduces of tensor parallelism."""
        role = self.role
        flops = tokens * (weight_flops(role) + attention_flops(role, keys)) / role.width
        reduced = 2 * role.shape.layers * tokens * role.shape.hidden * element_bytes(role)
        return self.speeds.arithmetic_s(flops) + self.speeds.ring_s(2 * reduced, role.width)
