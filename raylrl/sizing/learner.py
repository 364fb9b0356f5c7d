"""The bytes of one learner worker, as raylrl/learner/zero.py sets DeepSpeed up."""

from raylrl.sizing.activations import activation_bytes, head_bytes
from raylrl.sizing.hardware import FP32, element_bytes, runtime_bytes
from raylrl.sizing.roles import Role

# In elements. The first is zero.py's, which takes seconds to import. The rest are DeepSpeed's defaults.
CPU_BUCKET = 2**24
GPU_BUCKET = 5 * 10**8
MAX_GATHERED = 10**9
SUB_GROUP = 10**9
# Master weights, their gradient and Adam's moments, in fp32. Then, at stage 3, the fp32 sum of the micro-batches'
# gradients, and below it that sum and a copy of the weights, both in bf16.
OFFLOADED_BYTES = 5 * FP32


def learner_bytes(role: Role) -> dict[str, float]:
    """At the higher of its two peaks: a backward pass that adds to earlier gradients, or the update."""
    resident = {
        "weights": _weights(role),
        "gradients": _gradients(role),
        "optimiser": _optimiser(role),
        "reference": _reference(role),
    }
    backward = {"activations": activation_bytes(role), "head": head_bytes(role), "buffers": _backward_buffers(role)}
    update = {"buffers": _update_buffers(role)}
    peak = max(backward, update, key=lambda parts: sum(parts.values()))
    return resident | peak | {"runtime": runtime_bytes(role)}


def host_bytes(role: Role) -> float:
    """What one worker offloads."""
    if not _is_offloaded(role):
        return 0
    reference = _trained_weights(role) if role.is_policy and role.settings.kl.coef else 0
    return OFFLOADED_BYTES * role.shape.trained / role.model.learner.workers + reference


def _trained_weights(role: Role) -> float:
    learner = role.model.learner
    return element_bytes(role) * role.shape.trained / (learner.workers if learner.zero == 3 else 1)


def _weights(role: Role) -> float:
    learner = role.model.learner
    frozen = element_bytes(role) * role.shape.frozen / (learner.workers if learner.zero == 3 else 1)
    return frozen + _trained_weights(role)


def _is_offloaded(role: Role) -> bool:
    """Without a GPU, what is offloaded stays in the same memory."""
    return role.model.learner.offload and role.gpus > 0


def _shard(role: Role) -> float:
    """The elements that this worker updates on its device."""
    learner = role.model.learner
    return 0 if _is_offloaded(role) else role.shape.trained / (learner.workers if learner.zero else 1)


def _gradients(role: Role) -> float:
    stage, size = role.model.learner.zero, element_bytes(role)
    if stage == 1:  # Whole. In bf16, autograd's own stay allocated beside their fp32 sum.
        return role.shape.trained * (FP32 + (size if size < FP32 else 0))
    if stage == 2 and size < FP32:  # Even with offload, DeepSpeed keeps their fp32 sum on the GPU.
        return FP32 * role.shape.trained / role.model.learner.workers
    return FP32 * _shard(role)


def _optimiser(role: Role) -> float:
    """Adam's two moments, and the master weights, unless those are the model's own."""
    return FP32 * _shard(role) * (3 if role.model.learner.zero or element_bytes(role) < FP32 else 2)


def _reference(role: Role) -> float:
    return _trained_weights(role) if role.is_policy and role.settings.kl.coef and not _is_offloaded(role) else 0


def _backward_buffers(role: Role) -> float:
    shape, stage, size = role.shape, role.model.learner.zero, element_bytes(role)
    if stage < 2:
        return 0
    bucket = _tuned(role, "reduce_bucket_size", GPU_BUCKET if role.gpus else CPU_BUCKET)
    reduced = size * bucket + FP32 * min(bucket, shape.trained)
    if stage == 2:  # In fp32, a micro-batch's shard is complete before it is added to the sum.
        return reduced + (FP32 * _shard(role) if size == FP32 else 0)
    return reduced + size * min(shape.parameters, _tuned(role, "stage3_max_live_parameters", MAX_GATHERED))


def _update_buffers(role: Role) -> float:
    """The gradients, flattened."""
    learner = role.model.learner
    if learner.zero == 0:
        return FP32 * min(role.shape.trained, GPU_BUCKET) if learner.workers > 1 else 0
    if learner.zero == 3:
        return FP32 * min(_shard(role), _tuned(role, "sub_group_size", SUB_GROUP))
    return FP32 * _shard(role) if element_bytes(role) == FP32 else 0  # In bf16 they are summed flat already.


def _tuned(role: Role, key: str, default: int) -> float:
    value = role.model.learner.deepspeed.get("zero_optimization", {}).get(key)
    return value if isinstance(value, int | float) else default
