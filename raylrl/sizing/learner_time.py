"""How long a policy's learner takes over one step's batch: its arithmetic, its traffic, its updates and its offload."""

import math

from raylrl.sizing.memory import FP32, element_bytes
from raylrl.sizing.roles import Role
from raylrl.sizing.speeds import Speeds
from raylrl.sizing.traffic import learner_traffic_bytes
from raylrl.sizing.work import Work, attention_flops, frozen_passes, minibatches, training_passes, weight_flops

LAUNCH_S = 0.4e-3  # For Python to launch one layer's forward kernels, which bounds the time of a small micro-batch.
FEED_FORWARD_SHARE = 2 / 3  # Of a layer's products with its weights.
UPDATE_BYTES = 8 * FP32  # What Adam reads and writes for a parameter.
# The parameters that Adam updates in a second on the host: for one worker, and for all of a node's together.
HOST_UPDATES_PER_S, NODE_UPDATES_PER_S = 0.5e9, 2e9


def learning_s(role: Role, work: Work, speeds: Speeds) -> float:
    settings, learner = role.settings, role.model.learner
    group = work.group_learned(role)
    rows = settings.batch.prompts / minibatches(settings) / learner.workers  # On one worker, in one update.
    if role.shape.is_packed:
        tokens = rows * group.given_tokens
        pack_tokens = max(learner.micro_batch_tokens, group.given_length / learner.sequence_parallel)
        micro_batches = math.ceil(tokens / pack_tokens)
    else:
        tokens = rows * group.size * group.given_length
        micro_batches = math.ceil(rows * group.size)

    arithmetic_s = micro_batches * _micro_batch_s(role, tokens / micro_batches, group.given_length, speeds)
    traffic_s = _traffic_s(role, micro_batches, speeds)
    hidden_s = speeds.pace.overlap * min(arithmetic_s, traffic_s) if learner.zero >= 2 else 0
    update_s = arithmetic_s + traffic_s - hidden_s + _optimizer_s(role, micro_batches, speeds)
    return minibatches(settings) * training_passes(settings) * update_s + _reference_swap_s(role, speeds)


def _micro_batch_s(role: Role, tokens: float, length: float, speeds: Speeds) -> float:
    """The passes over `tokens` in sequences of `length`, with an update's share of the passes without gradients."""
    shape, learner = role.shape, role.model.learner
    backward = shape.trained_layers / shape.layers  # The backward pass ends at the lowest trained layer.
    forwards = 1 + frozen_passes(role.settings) / training_passes(role.settings)
    if learner.recomputes_layers:
        forwards += backward
    # A product's backward pass makes two gradients, or one where its weights are frozen.
    weight_passes = forwards + backward * (1 if shape.is_adapted else 2)
    if learner.tiled_mlp:
        weight_passes += backward * FEED_FORWARD_SHARE
    layer_passes = forwards + 2 * backward

    flops = tokens * (weight_passes * weight_flops(role) + layer_passes * attention_flops(role, length / 2))
    reading_s = speeds.memory_s(weight_passes * element_bytes(role) * shape.parameters)
    launching_s = speeds.delay_s(layer_passes * shape.layers * LAUNCH_S)
    seconds = max(speeds.arithmetic_s(flops), reading_s, launching_s)

    layer_bytes = tokens * shape.layers * element_bytes(role)  # For each element that a token has in a layer.
    if learner.sequence_parallel > 1:  # Queries, keys, values and outputs change hands in each pass.
        exchanged = 2 * (shape.widest.heads + shape.widest.key_heads) * shape.widest.head_dim
        seconds += speeds.ring_s((forwards + backward) * layer_bytes * exchanged, learner.sequence_parallel)
    if learner.offload_activations:
        seconds += speeds.host_link_s(2 * layer_bytes * shape.hidden)
    return seconds


def _traffic_s(role: Role, micro_batches: int, speeds: Speeds) -> float:
    """Below stage 3 most of it is all-reduces, which go around the ring twice."""
    laps = 1 if role.model.learner.zero == 3 else 2
    return speeds.ring_s(laps * learner_traffic_bytes(role, micro_batches), role.processes)


def _optimizer_s(role: Role, micro_batches: int, speeds: Speeds) -> float:
    learner = role.model.learner
    shard = role.shape.trained / (learner.workers if learner.zero else 1)
    if not learner.offload:
        return speeds.memory_s(UPDATE_BYTES * shard)
    # The gradients' sum goes to the host after each micro-batch, and comes back for the next.
    moved = (2 * micro_batches - 1) * FP32 * shard + element_bytes(role) * shard
    workers_on_node = min(learner.workers, speeds.gpus_per_node)
    updates_per_s = min(HOST_UPDATES_PER_S, NODE_UPDATES_PER_S / workers_on_node)
    return speeds.host_link_s(moved) + speeds.delay_s(shard / updates_per_s)


def _reference_swap_s(role: Role, speeds: Speeds) -> float:
    """An offloaded reference changes places with the policy's weights, and changes back."""
    learner = role.model.learner
    if not learner.offload or not role.settings.kl.coef or role.settings.algo == "sft":
        return 0
    held = element_bytes(role) * role.shape.trained / (learner.workers if learner.zero == 3 else 1)
    return speeds.host_link_s(4 * held)
