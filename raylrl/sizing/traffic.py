"""What a learner's workers send to each other."""

from raylrl.sizing.memory import FP32, element_bytes
from raylrl.sizing.roles import Role
from raylrl.sizing.work import frozen_passes, training_passes


def learner_traffic_bytes(role: Role, micro_batches: int) -> float:
    """The bytes that one worker hands to NCCL's collectives for an update on that many micro-batches of its own.

    An all-reduce, a reduce or a broadcast counts as its tensor, an all-gather as its output, and a reduce-scatter as
    its input. An update has its share of the step's passes without gradients. Sequence parallelism is not counted.
    """
    learner, shape = role.model.learner, role.shape
    if learner.workers == 1:
        return 0
    trained_bytes = element_bytes(role) * shape.trained
    if learner.zero == 0:
        return FP32 * shape.trained
    if learner.zero == 1:  # The gradients' sum, and then the new weights.
        return FP32 * shape.trained + trained_bytes
    if learner.zero == 2:  # Each micro-batch's gradients, and then the new weights.
        return micro_batches * trained_bytes + trained_bytes
    gathers = 2 + frozen_passes(role.settings) / training_passes(role.settings)
    return micro_batches * (gathers * element_bytes(role) * shape.parameters + trained_bytes)
