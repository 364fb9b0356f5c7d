"""How many bytes a number takes in a role, which is a group of processes such as the policy's learner.

`role.shape` holds the dimensions of the role's model.
"""

from raylrl.models.weights import compute_dtype
from raylrl.sizing.roles import SizedRole

FP32_BYTES = 4
BF16_BYTES = 2
FP8_BYTES = 1
BITS_PER_BYTE = 8


def bytes_per_element(role: SizedRole) -> int:
    """Returns the size of the numbers that the role computes with.

    Under `dtype=auto`, a scorer (an encoder or a reward model) computes in fp32. For other roles, a GPU is assumed to
    have bf16, and a CPU to be like the CPU that this process runs on.
    """
    if role.model_settings.dtype == "auto" and role.kind == "scorer":
        return FP32_BYTES
    if role.model_settings.dtype == "auto" and role.is_on_gpu:
        return BF16_BYTES
    return compute_dtype(role.model_settings.dtype, "cpu").itemsize


def stored_weight_bytes(role: SizedRole, parameters: int) -> float:
    """Returns the bytes that `parameters` parameters take. That count must include all the model's quantised ones."""
    shape = role.shape
    plain_bytes = bytes_per_element(role) * (parameters - shape.quantized_parameters)
    quantized_bytes = shape.quantized_parameters * shape.quantized_bits / BITS_PER_BYTE
    return plain_bytes + quantized_bytes
