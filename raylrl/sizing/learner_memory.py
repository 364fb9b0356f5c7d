"""The memory that one worker of a learner takes, on its device and on the host. docs/memory.md tabulates it.

A learner trains a model on several workers with DeepSpeed. Its ZeRO stage, `learner.zero`, says what each worker holds
only a *shard* of: nothing at stage 0, the optimiser's state at 1, also the gradients at 2, and also the weights at 3.
The *reference* is the copy of a policy's trained weights against which the KL penalty is measured.

`role` is always a learner, and `role.shape` holds its model's dimensions. With `learner.offload`, the optimiser's state
and the reference are kept in host memory. `stored_weight_bytes` counts any quantised weights at their smaller size.
"""

from raylrl.sizing.activations import (
    activation_bytes,
    checkpointed_input_bytes,
    offloads_activations,
    output_head_bytes,
)
from raylrl.sizing.precision import FP32_BYTES, bytes_per_element, stored_weight_bytes
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.runtime import runtime_overhead_bytes

# Gradients are summed between workers a bucket at a time. This constant is copied from learner/zero.py, because that
# file takes seconds to import.
CPU_BUCKET_ELEMENTS = 2**24
# These are DeepSpeed's defaults for reduce_bucket_size, stage3_max_live_parameters and sub_group_size.
GPU_BUCKET_ELEMENTS = 5 * 10**8
MAX_GATHERED_ELEMENTS = 10**9
SUB_GROUP_ELEMENTS = 10**9

ADAM_MOMENTS = 2
# With offload, the host holds four fp32 numbers for each parameter: the master weight, its gradient, and Adam's two
# moments. At stage 3, a fifth is the sum of the micro-batches' gradients. Below stage 3, the host holds that sum and a
# copy of the weight in bf16, which together take as much as one fp32 number.
OFFLOADED_BYTES_PER_PARAMETER = 5 * FP32_BYTES
PINNED_MEMORY_FACTOR = 2  # torch rounds pinned memory up to a power of two, which at worst doubles it.


def learner_bytes_by_part(role: SizedRole) -> dict[str, float]:
    """Returns the parts of a worker's memory on its device, at the higher of its two peaks.

    One peak is a backward pass that adds to the gradients of earlier micro-batches. The other is the update.
    """
    resident_parts = {
        "weights": _weight_bytes(role),
        "gradients": _gradient_bytes(role),
        "optimiser": _optimiser_bytes(role),
        "reference": _reference_bytes_on_device(role),
    }
    backward_parts = {
        "activations": activation_bytes(role),
        "head": output_head_bytes(role),
        "buffers": _dequantizing_buffer_bytes(role) + _zero_buffer_bytes(role),
    }
    update_parts = {"buffers": _update_buffer_bytes(role)}
    peak_parts = max(backward_parts, update_parts, key=lambda parts: sum(parts.values()))
    return resident_parts | peak_parts | {"runtime": runtime_overhead_bytes(role)}


def offloaded_bytes_per_worker(role: SizedRole) -> float:
    """Returns the host memory that one worker takes for what it offloads from its GPU."""
    offloaded_activation_bytes = 0
    if offloads_activations(role):
        offloaded_activation_bytes = PINNED_MEMORY_FACTOR * checkpointed_input_bytes(role)
    if not _offloads_optimiser(role):
        return offloaded_activation_bytes
    workers = role.model_settings.learner.workers
    optimiser_bytes = OFFLOADED_BYTES_PER_PARAMETER * role.shape.trained_parameters / workers
    return optimiser_bytes + _reference_bytes(role) + offloaded_activation_bytes


def learner_bytes_moved_on_sleep(role: SizedRole) -> float:
    """Returns what a worker moves to the host under `colocate`, while engines or other learners use its GPU."""
    zero_stage = role.model_settings.learner.zero
    # Stages 1 and 3 keep their gradients' buffers from step to step, and stage 3 also keeps its bucket.
    gradient_buffer_bytes: float = 0
    if zero_stage == 1:
        gradient_buffer_bytes = FP32_BYTES * role.shape.trained_parameters
    elif zero_stage == 3:
        bucket_bytes = bytes_per_element(role) * _zero_option(role, "reduce_bucket_size", GPU_BUCKET_ELEMENTS)
        gradient_buffer_bytes = _gradient_bytes(role) + bucket_bytes
    return _weight_bytes(role) + _optimiser_bytes(role) + _reference_bytes_on_device(role) + gradient_buffer_bytes


def trained_weight_bytes_per_worker(role: SizedRole) -> float:
    """Returns the size of the trained weights that one worker holds."""
    return bytes_per_element(role) * role.shape.trained_parameters / _weight_shards(role)


def updated_parameters_per_worker(role: SizedRole) -> float:
    """Returns the number of parameters that one worker updates, whether on its device or on the host."""
    learner = role.model_settings.learner
    optimiser_shards = learner.workers if learner.zero else 1
    return role.shape.trained_parameters / optimiser_shards


def _updated_parameters_on_device(role: SizedRole) -> float:
    return 0 if _offloads_optimiser(role) else updated_parameters_per_worker(role)


def _offloads_optimiser(role: SizedRole) -> bool:
    """Returns whether the optimiser's state leaves the device. On a CPU, it is in host memory already."""
    return role.model_settings.learner.offload and role.is_on_gpu


def _weight_shards(role: SizedRole) -> int:
    """Returns the number of workers among which one copy of the weights is divided."""
    learner = role.model_settings.learner
    return learner.workers if learner.zero == 3 else 1


def _weight_bytes(role: SizedRole) -> float:
    frozen_bytes = stored_weight_bytes(role, role.shape.frozen_parameters) / _weight_shards(role)
    return frozen_bytes + trained_weight_bytes_per_worker(role)


def _gradient_bytes(role: SizedRole) -> float:
    learner = role.model_settings.learner
    element_bytes = bytes_per_element(role)
    is_mixed_precision = element_bytes < FP32_BYTES
    if learner.zero == 1:  # The gradients are not sharded.
        bytes_per_parameter = FP32_BYTES
        if is_mixed_precision:  # Autograd's own gradients stay allocated beside their fp32 sum.
            bytes_per_parameter += element_bytes
        return role.shape.trained_parameters * bytes_per_parameter
    if learner.zero == 2 and is_mixed_precision:  # Even with offload, DeepSpeed sums the gradients on the GPU.
        return FP32_BYTES * role.shape.trained_parameters / learner.workers
    return FP32_BYTES * _updated_parameters_on_device(role)


def _optimiser_bytes(role: SizedRole) -> float:
    """Returns the size of Adam's moments and of the fp32 master weights, unless those are the model's own weights."""
    numbers_per_parameter = ADAM_MOMENTS
    has_master_weights = role.model_settings.learner.zero > 0 or bytes_per_element(role) < FP32_BYTES
    if has_master_weights:
        numbers_per_parameter += 1
    return FP32_BYTES * _updated_parameters_on_device(role) * numbers_per_parameter


def _reference_bytes(role: SizedRole) -> float:
    has_reference = role.is_policy and role.job_settings.kl.coef
    return trained_weight_bytes_per_worker(role) if has_reference else 0


def _reference_bytes_on_device(role: SizedRole) -> float:
    return 0 if _offloads_optimiser(role) else _reference_bytes(role)


def _dequantizing_buffer_bytes(role: SizedRole) -> float:
    """Returns the size of the buffers that unpack quantised weights: one layer, and as much again in temporaries."""
    return 2 * bytes_per_element(role) * role.shape.quantized_parameters / role.shape.layers


def _zero_buffer_bytes(role: SizedRole) -> float:
    """Returns the size of the buffers in which ZeRO gathers weights or reduces gradients in a backward pass."""
    shape = role.shape
    learner = role.model_settings.learner
    element_bytes = bytes_per_element(role)
    if learner.zero < 2:  # The gradients are reduced only after the last micro-batch.
        return 0

    default_bucket_elements = GPU_BUCKET_ELEMENTS if role.is_on_gpu else CPU_BUCKET_ELEMENTS
    bucket_elements = _zero_option(role, "reduce_bucket_size", default_bucket_elements)
    # A tensor that overfills the bucket is reduced whole.
    elements_reduced_at_once = min(max(bucket_elements, shape.largest_trained_numel), shape.trained_parameters)

    if learner.zero == 2:
        bucket_count = 2 if role.is_on_gpu else 1  # On a GPU, one bucket is filled while the other is reduced.
        reducing_bytes = element_bytes * (bucket_count * bucket_elements + elements_reduced_at_once)
        # In fp32, the worker's whole shard of a micro-batch's gradients is held before it is added to the running sum.
        if element_bytes == FP32_BYTES:
            return reducing_bytes + FP32_BYTES * _updated_parameters_on_device(role)
        return reducing_bytes

    # At stage 3, the gradients are scaled and then laid out by rank, which takes two copies.
    reducing_bytes = element_bytes * (bucket_elements + 2 * elements_reduced_at_once)
    fp32_shard_bytes = FP32_BYTES * elements_reduced_at_once / learner.workers
    gathered_elements = min(shape.parameters, _zero_option(role, "stage3_max_live_parameters", MAX_GATHERED_ELEMENTS))
    return reducing_bytes + fp32_shard_bytes + element_bytes * gathered_elements


def _update_buffer_bytes(role: SizedRole) -> float:
    """Returns the size of the flattened copy of the gradients that an update makes."""
    learner = role.model_settings.learner
    if learner.zero == 0:
        if learner.workers == 1:  # There is no all-reduce to flatten them for.
            return 0
        return FP32_BYTES * min(role.shape.trained_parameters, GPU_BUCKET_ELEMENTS)
    if learner.zero == 3:  # DeepSpeed updates one sub-group of the parameters at a time.
        sub_group_elements = _zero_option(role, "sub_group_size", SUB_GROUP_ELEMENTS)
        return FP32_BYTES * min(_updated_parameters_on_device(role), sub_group_elements)
    if bytes_per_element(role) != FP32_BYTES:  # In bf16, the gradients are summed in a flat buffer already.
        return 0
    return FP32_BYTES * _updated_parameters_on_device(role)


def _zero_option(role: SizedRole, key: str, default: int) -> float:
    """Returns the number that the user gave for `key` in DeepSpeed's `zero_optimization`, or else `default`."""
    value = role.model_settings.learner.deepspeed.get("zero_optimization", {}).get(key)
    return value if isinstance(value, int | float) else default
