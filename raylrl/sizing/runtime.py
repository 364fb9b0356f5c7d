"""The *runtime overhead* of a process: the memory that it takes whatever its model, such as for its CUDA context.

A *role* is a group of processes that do the same work: a learner's workers, a model's engines, or the scorers that run
an encoder or a reward model.
"""

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.roles import SizedRole

# On a CPU, this is Python, the libraries and the gaps in the heap. benchmarks/memory.py fitted the figures.
CPU_RUNTIME_GB = {"learner": 1.0, "engines": 0.55, "scorer": 0.55}
# These three are allowances, and were not fitted to measurements.
CPU_VLLM_RUNTIME_GB = 2.0  # vLLM starts further processes.
GPU_RUNTIME_GB = 1.0  # A CUDA context, with its workspaces.
GPU_VLLM_RUNTIME_GB = 1.5  # vLLM also has CUDA graphs.


def runtime_overhead_gb(role: SizedRole) -> float:
    """Returns the overhead of one of the role's processes: on its GPU if it has one, and otherwise in host memory."""
    if role.is_on_gpu:
        return GPU_VLLM_RUNTIME_GB if role.is_vllm else GPU_RUNTIME_GB
    return CPU_VLLM_RUNTIME_GB if role.is_vllm else CPU_RUNTIME_GB[role.kind]


def runtime_overhead_bytes(role: SizedRole) -> float:
    """Returns `runtime_overhead_gb` in bytes."""
    return GB * runtime_overhead_gb(role)
