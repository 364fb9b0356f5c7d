"""How long one replica of a model's engines, or a scorer, takes over a step's rows.

An engine prefills the tokens that it is given, and then decodes in *rounds*. A round gives one token to each sequence
in the batch, and for that it reads the weights and those sequences' KV cache. Once the batch has drained, the longest
reply goes on alone, which is the *tail*. A scorer, which runs an encoder or a reward model, only prefills.

A *row* is one example of the dataset, and a *group* is the sequences that the model gets for one row. A group's
`input_length` is that of one sequence, and its `total_input_tokens` count the prefix that its sequences share once.
`role` stands for all of the model's replicas, and `role.shape` holds the model's dimensions.

`speeds` turns FLOPs and bytes into seconds at an assumed *pace*, which is fast, usual or slow. `speeds.delay_s` scales
a fixed time by that pace. `speeds.ring_pass_s` is the time to pass some bytes once around a ring of GPUs.
"""

from dataclasses import dataclass

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.engine_memory import sequence_cache_bytes
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.precision import bytes_per_element
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.speeds import RING_PASSES_PER_ALL_REDUCE, Speeds
from raylrl.sizing.work import (
    SequenceGroup,
    attention_flops_per_token,
    expert_parameters,
    idle_expert_share,
    weight_flops_per_token,
)

# One layer's small kernels take this long in a round, however few sequences there are.
GRAPH_LAYER_S = 50e-6  # If they are replayed as a CUDA graph.
EAGER_LAYER_S = 600e-6  # If Python launches them one by one.
ALL_REDUCES_PER_LAYER = 2  # Tensor parallelism has one after the attention, and one after the feed-forward block.
ALL_REDUCE_LATENCY_S = 15e-6
SEQUENCE_OVERHEAD_S = 20e-6  # To schedule a sequence, sample its token, and hand the token on with its log-prob.


@dataclass(frozen=True)
class ReplicaTimer:
    """Times one replica, which tensor parallelism may spread over several GPUs."""

    role: SizedRole
    speeds: Speeds
    cache_bytes: float
    """The size of vLLM's KV cache on each of the replica's GPUs."""

    def prefill_and_decode_s(self, group: SequenceGroup, rows: float, rows_at_once: float) -> float:
        """Returns the time to prefill and decode `rows` rows, if `rows_at_once` rows are always ready to be batched."""
        mean_prefill_keys = group.input_length / 2  # On average, a token has half of its sequence before it.
        prefill_s = self._forward_s(tokens=rows * group.total_input_tokens, keys=mean_prefill_keys)
        if not group.mean_sampled_tokens:
            return prefill_s
        batch_size = self._batch_size(group, rows_at_once)
        rounds = rows * group.size * group.mean_sampled_tokens / batch_size
        mean_length = group.input_length + group.mean_sampled_tokens / 2
        return prefill_s + rounds * self._round_s(batch_size, mean_length)

    def longest_reply_tail_s(self, group: SequenceGroup) -> float:
        """Returns the time for which the longest reply goes on after the replies of mean length have ended."""
        rounds = group.max_sampled_tokens - group.mean_sampled_tokens
        if not rounds:
            return 0
        mean_length = group.input_length + group.mean_sampled_tokens + rounds / 2
        return rounds * self._round_s(batch_size=1, length=mean_length)

    def _batch_size(self, group: SequenceGroup, rows_at_once: float) -> float:
        """Returns the sequences in a round, as limited by the rows that are ready, `max_num_seqs`, and the KV cache."""
        batch_size = min(rows_at_once * group.size, self.role.model_settings.sequences_at_once)
        if self.role.is_vllm:  # The transformers engine always has room for its whole batch at full length.
            tokens_per_sequence = group.total_input_tokens / group.size + group.mean_sampled_tokens
            bytes_per_sequence = max(sequence_cache_bytes(self.role, tokens_per_sequence), 1)
            batch_size = min(batch_size, self.cache_bytes / bytes_per_sequence)
        return max(batch_size, 1)

    def _round_s(self, batch_size: float, length: float) -> float:
        """Returns the time of a round for `batch_size` sequences that have `length` tokens each."""
        role = self.role
        speeds = self.speeds
        # The products with the weights are bound by memory in a small batch, and by arithmetic in a large one.
        reading_weights_s = speeds.memory_access_s(self._weight_bytes_read(batch_size))
        multiplying_weights_s = self._forward_s(tokens=batch_size, keys=0)  # With no keys, attention is left out.
        weights_s = max(reading_weights_s, multiplying_weights_s)
        reading_cache_s = speeds.memory_access_s(batch_size * sequence_cache_bytes(role, length))

        has_cuda_graphs = role.is_vllm and not role.model_settings.engine_kwargs.get("enforce_eager")
        layer_latency_s = GRAPH_LAYER_S if has_cuda_graphs else EAGER_LAYER_S
        if role.tensor_parallel > 1:
            layer_latency_s += ALL_REDUCES_PER_LAYER * ALL_REDUCE_LATENCY_S
        overhead_s = speeds.delay_s(role.shape.layers * layer_latency_s + batch_size * SEQUENCE_OVERHEAD_S)
        return weights_s + reading_cache_s + overhead_s

    def _weight_bytes_read(self, batch_size: float) -> float:
        """Returns the bytes of weights that one GPU reads in a round.

        An expert is left unread only if no token of the batch chooses it, so a large batch reads nearly all experts.
        """
        weight_bytes = peak_memory_per_rank(self.role).gb_by_part["weights"] * GB
        parameters_in_experts = expert_parameters(self.role)
        if not parameters_in_experts:
            return weight_bytes
        # The idle share is the share of the experts that one token does not visit.
        unread_share_of_experts = idle_expert_share(self.role) ** batch_size
        unread_share_of_weights = unread_share_of_experts * parameters_in_experts / self.role.shape.parameters
        return weight_bytes * (1 - unread_share_of_weights)

    def _forward_s(self, tokens: float, keys: float) -> float:
        """Returns the time to compute `tokens` that attend to `keys` each, with tensor parallelism's all-reduces."""
        role = self.role
        shape = role.shape
        flops_per_token = weight_flops_per_token(role) + attention_flops_per_token(role, keys)
        flops_per_gpu = tokens * flops_per_token / role.tensor_parallel
        reduced_bytes = ALL_REDUCES_PER_LAYER * shape.layers * tokens * shape.hidden_size * bytes_per_element(role)
        all_reduce_s = self.speeds.ring_pass_s(RING_PASSES_PER_ALL_REDUCE * reduced_bytes, gpus=role.tensor_parallel)
        return self.speeds.arithmetic_s(flops_per_gpu) + all_reduce_s
