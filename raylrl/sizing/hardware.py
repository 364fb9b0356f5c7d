"""What a role's memory owes to the kind of device that it runs on."""

from raylrl.cluster.cards import GB
from raylrl.models.weights import compute_dtype
from raylrl.sizing.roles import Role

FP32 = 4

# Python, the libraries and the heap's gaps. Fitted by benchmarks/memory.py.
CPU_RUNTIME_GB = {"learner": 1.0, "engines": 0.55, "scorer": 0.55}
# Allowances: for a CUDA context with its workspaces, and for vLLM's further processes or its CUDA graphs.
GPU_RUNTIME_GB, GPU_VLLM_RUNTIME_GB, CPU_VLLM_RUNTIME_GB = 1.0, 1.5, 2.0


def runtime_bytes(role: Role) -> float:
    if role.gpus:
        return GB * (GPU_VLLM_RUNTIME_GB if role.is_vllm else GPU_RUNTIME_GB)
    return GB * (CPU_VLLM_RUNTIME_GB if role.is_vllm else CPU_RUNTIME_GB[role.kind])


def element_bytes(role: Role) -> int:
    """Of its arithmetic. A GPU is taken to have bf16, and a CPU to be like this one."""
    if role.model.dtype == "auto" and role.kind == "scorer":
        return FP32
    if role.model.dtype == "auto" and role.gpus:
        return 2
    return compute_dtype(role.model.dtype, "cpu").itemsize
