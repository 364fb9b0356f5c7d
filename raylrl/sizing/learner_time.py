"""How long a policy's learner takes over one step's batch: its arithmetic, its traffic, its updates and its offload.

A step trains on its batch one or more times, each time in one or more *updates* of the weights. In an update, each
worker takes its share of the rows forward and backward in *micro-batches*. `_micro_batch_s` counts that work in units
of one forward pass over all layers.

`role` is always a learner, which is the group of workers that trains one model. `role.shape` holds that model's
dimensions. A *row* is one example of the dataset, and its *group* is the sequences that are trained on for that row.
*Traffic* is what the workers send to each other. A *ring pass* sends data once around them, as an all-gather does.

`speeds` turns FLOPs and bytes into seconds at an assumed *pace*, which is fast, usual or slow. `speeds.delay_s` scales
a fixed time by that pace.
"""

import math

from raylrl.sizing.learner_memory import trained_weight_bytes_per_worker, updated_parameters_per_worker
from raylrl.sizing.precision import FP32_BYTES, bytes_per_element
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.speeds import RING_PASSES_PER_ALL_REDUCE, Speeds
from raylrl.sizing.traffic import learner_traffic_bytes
from raylrl.sizing.work import (
    Workload,
    attention_flops_per_token,
    no_grad_passes_per_step,
    training_passes_per_step,
    updates_per_pass,
    weight_flops_per_token,
)
from raylrl.tasks.stages import Stage

# Python takes this long to launch one layer's forward kernels, which bounds the time of a small micro-batch.
LAYER_LAUNCH_S = 0.4e-3
FEED_FORWARD_SHARE = 2 / 3  # About this share of a layer's weights is in its feed-forward block.
BACKWARD_COST = 2  # The backward pass of a matrix product makes a gradient for each of its two factors.
FROZEN_BACKWARD_COST = 1  # Frozen weights need no gradient.
ADAM_BYTES_PER_PARAMETER = 8 * FP32_BYTES  # Adam reads and writes a weight, its gradient and its two moments.
# On the host, Adam updates this many parameters in a second: for one worker, and for all of a node's workers together.
WORKER_HOST_UPDATES_PER_S = 0.5e9
NODE_HOST_UPDATES_PER_S = 2e9
REFERENCE_SWAP_COPIES = 4  # The policy's weights and the reference's are swapped, and then swapped back.


def learner_step_s(role: SizedRole, workload: Workload, speeds: Speeds) -> float:
    """Returns the time that the learner `role` takes for one step."""
    learner = role.model_settings.learner
    # The group has `size` sequences, each of `input_length` tokens, which counts both the prompt and the reply.
    group = workload.group_learned_per_row(role)

    # These three are counted for one worker, in one update.
    rows = role.job_settings.batch.prompts / updates_per_pass(role) / learner.workers
    if role.shape.packs_sequences:  # A micro-batch holds many sequences, with each row's prompt only once.
        tokens = rows * group.total_input_tokens
        tokens_per_micro_batch = max(learner.micro_batch_tokens, group.input_length / learner.sequence_parallel)
        micro_batches = math.ceil(tokens / tokens_per_micro_batch)
    else:  # Each sequence is a micro-batch of its own.
        tokens = rows * group.size * group.input_length
        micro_batches = math.ceil(rows * group.size)

    passes_s = micro_batches * _micro_batch_s(role, tokens / micro_batches, group.input_length, speeds)
    traffic_s = _traffic_s(role, micro_batches, speeds)
    overlapped_s = 0.0
    if learner.zero >= 2:  # Only ZeRO stages 2 and 3 communicate while the passes run.
        overlapping_share = speeds.pace.traffic_overlap
        overlapped_s = overlapping_share * min(passes_s, traffic_s)
    update_s = passes_s + traffic_s - overlapped_s + _optimiser_s(role, micro_batches, speeds)

    updates = updates_per_pass(role) * training_passes_per_step(role)
    return updates * update_s + _reference_swap_s(role, speeds)


def _micro_batch_s(role: SizedRole, tokens: float, sequence_length: float, speeds: Speeds) -> float:
    """Returns the time of all passes over a micro-batch of `tokens`, with its share of the passes without gradients."""
    shape = role.shape
    learner = role.model_settings.learner
    element_bytes = bytes_per_element(role)

    backward_share = shape.trained_layers / shape.layers  # The backward pass ends at the lowest trained layer.
    # The passes without gradients compute the old and the reference log-probs, once for all of a step's updates.
    forward_passes = 1 + no_grad_passes_per_step(role) / training_passes_per_step(role)
    if learner.uses_gradient_checkpointing:
        forward_passes += backward_share
    weight_backward_cost = FROZEN_BACKWARD_COST if shape.uses_lora else BACKWARD_COST
    weight_passes = forward_passes + backward_share * weight_backward_cost
    if learner.tiled_mlp:  # The feed-forward blocks are computed once more.
        weight_passes += backward_share * FEED_FORWARD_SHARE
    # Attention has no frozen factor, so its backward pass has the full cost even under LoRA.
    attention_passes = forward_passes + BACKWARD_COST * backward_share

    # The slowest of three things sets the time: the arithmetic, reading the weights, and launching the kernels.
    mean_keys = sequence_length / 2  # On average, a token has half of its sequence before it.
    weight_flops = weight_passes * weight_flops_per_token(role)
    attention_flops = attention_passes * attention_flops_per_token(role, mean_keys)
    arithmetic_s = speeds.arithmetic_s(tokens * (weight_flops + attention_flops))
    reading_s = speeds.memory_access_s(weight_passes * element_bytes * shape.parameters)
    # Frozen weights save arithmetic but few launches, so the launches are counted as attention's passes are.
    launching_s = speeds.delay_s(attention_passes * shape.layers * LAYER_LAUNCH_S)
    seconds = max(arithmetic_s, reading_s, launching_s)

    bytes_per_unit_width = tokens * shape.layers * element_bytes  # This is one element for each token and layer.
    if learner.sequence_parallel > 1:
        # In each pass, the workers exchange queries and outputs for every head, and keys and values for every key head.
        attention = shape.widest_attention_layer
        exchanged_width = 2 * (attention.heads + attention.key_heads) * attention.head_dim
        exchanged_bytes = (forward_passes + backward_share) * bytes_per_unit_width * exchanged_width
        seconds += speeds.ring_pass_s(exchanged_bytes, gpus=learner.sequence_parallel)
    if learner.offload_activations:  # Each layer's input goes to the host, and comes back.
        seconds += speeds.host_copy_s(2 * bytes_per_unit_width * shape.hidden_size)
    return seconds


def _traffic_s(role: SizedRole, micro_batches: int, speeds: Speeds) -> float:
    """Returns the time that one update's traffic takes. Below ZeRO stage 3, most of that traffic is all-reduces."""
    ring_passes = 1 if role.model_settings.learner.zero == 3 else RING_PASSES_PER_ALL_REDUCE
    return speeds.ring_pass_s(ring_passes * learner_traffic_bytes(role, micro_batches), gpus=role.workers_or_replicas)


def _optimiser_s(role: SizedRole, micro_batches: int, speeds: Speeds) -> float:
    """Returns the time of Adam in one update. With offload, this includes the copies to and from the host."""
    learner = role.model_settings.learner
    parameters = updated_parameters_per_worker(role)
    if not learner.offload:
        return speeds.memory_access_s(ADAM_BYTES_PER_PARAMETER * parameters)

    # The gradients' sum goes to the host after each micro-batch, and comes back before each but the first.
    gradient_copies = 2 * micro_batches - 1
    gradient_bytes = gradient_copies * FP32_BYTES * parameters
    new_weight_bytes = bytes_per_element(role) * parameters
    copying_s = speeds.host_copy_s(gradient_bytes + new_weight_bytes)

    workers_on_node = min(learner.workers, speeds.gpus_per_node)
    parameters_per_s = min(WORKER_HOST_UPDATES_PER_S, NODE_HOST_UPDATES_PER_S / workers_on_node)
    return copying_s + speeds.delay_s(parameters / parameters_per_s)


def _reference_swap_s(role: SizedRole, speeds: Speeds) -> float:
    """Returns the time to bring an offloaded KL reference to the GPU in place of the policy's weights, and back."""
    uses_reference = role.job_settings.kl.coef and role.main_stage is not Stage.SFT
    if not (role.model_settings.learner.offload and uses_reference):
        return 0
    return speeds.host_copy_s(REFERENCE_SWAP_COPIES * trained_weight_bytes_per_worker(role))
