"""How many bytes a learner's workers send to each other, which depends on their ZeRO stage.

`role` is always a learner, which is the group of workers that trains one model. `role.shape` holds that model's
dimensions. An *update* is one step of the optimiser, and a training step has one or more. A *training pass* goes once
through the step's batch.
"""

from raylrl.sizing.precision import FP32_BYTES, bytes_per_element
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.work import no_grad_passes_per_step, training_passes_per_step

GATHERS_PER_TRAINING_PASS = 2  # Stage 3 gathers the weights for the forward pass, and again for the backward pass.


def learner_traffic_bytes(role: SizedRole, micro_batches: int) -> float:
    """Returns the bytes that one worker hands to NCCL's collectives in an update, if it has `micro_batches` of its own.

    An all-reduce, a reduce or a broadcast counts as its tensor, an all-gather as its output, and a reduce-scatter as
    its input. A step's forward passes without gradients are divided evenly among its updates. Sequence parallelism is
    not counted.
    """
    learner = role.model_settings.learner
    shape = role.shape
    if learner.workers == 1:
        return 0

    summed_gradient_bytes = FP32_BYTES * shape.trained_parameters
    new_weight_bytes = bytes_per_element(role) * shape.trained_parameters
    if learner.zero == 0:
        return summed_gradient_bytes
    if learner.zero == 1:  # Each worker updates only its shard, so the new weights are gathered afterwards.
        return summed_gradient_bytes + new_weight_bytes

    # From stage 2 on, the gradients of every micro-batch are sent as they are made.
    micro_batch_gradient_bytes = bytes_per_element(role) * shape.trained_parameters
    if learner.zero == 2:
        return micro_batches * micro_batch_gradient_bytes + new_weight_bytes

    # Stage 3 also gathers the weights for each pass without gradients, such as the KL reference model's.
    gathers = GATHERS_PER_TRAINING_PASS + no_grad_passes_per_step(role) / training_passes_per_step(role)
    gathered_weight_bytes = gathers * bytes_per_element(role) * shape.parameters
    return micro_batches * (gathered_weight_bytes + micro_batch_gradient_bytes)
