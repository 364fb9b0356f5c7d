"""The memory that the hardware offers a role, and how much of it the role takes at its present sizes.

A *role* is a group of processes that do the same work, and `str(role)` is its unique name, such as "policy learner". A
*rank* is one worker, or one GPU's part of a replica. The *plan* chooses each role's *sizes*, which are settings such as
its number of workers. A setting is *pinned* if the user or the task gave it, so that the plan may not change it. A
*fill* is the largest share of a GPU's memory that the plan allows itself to use, such as 0.85.

vLLM's *utilization* is its setting `gpu_memory_utilization`. vLLM takes that share of a GPU, and gives its KV cache
whatever the weights and activations leave of the share. To *offload* is to keep a learner's optimiser state or
activations in host memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.gpu_memory import GB, smallest_if_all_known
from raylrl.cluster.hardware import Hardware
from raylrl.errors import UsageError
from raylrl.sizing.engine_memory import fixed_cache_bytes
from raylrl.sizing.learner_memory import offloaded_bytes_per_worker
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.speeds import GpuKind, identify_gpu_kind

# A plan goes to a higher fill only if nothing else fits. The rest of the GPU is left for fragmentation, and for the
# error of the estimate.
USUAL_FILL = 0.85
HIGH_FILL = 0.9
HIGHEST_FILL = 0.95
FILLS = (USUAL_FILL, HIGH_FILL, HIGHEST_FILL)
HOST_FILL = 0.9  # The rest of a node's host memory is left for the processes themselves.


@dataclass(frozen=True)
class Capacity:
    """What a role can count on, on any of the nodes that suit it."""

    gpu_gb: float
    """The memory of the smallest GPU that the role may get."""
    gpu_kind: GpuKind
    """The model of that GPU, such as H100, with its speeds."""
    gpus_per_node: int
    """The GPUs of the largest node."""
    host_gb_for_role: float
    """The host memory that this role may offload to on one node. It is infinite if the nodes' memory is unknown."""
    host_gb_for_all_roles: float = math.inf
    """The host memory that all roles together may fill on one node. It too is infinite if unknown."""
    gpu_gb_held_by_others: float = 0
    """The memory that other roles keep on each GPU while this role runs, if the roles use the GPUs in turns."""

    def allowed_gpu_gb(self, fill: float) -> float:
        """Returns the memory that the role may take on one GPU, if the GPU is to be filled to the share `fill`."""
        return fill * self.gpu_gb - self.gpu_gb_held_by_others


def capacities_of(roles: Sequence[SizedRole], hardware: Hardware) -> dict[str, Capacity]:
    """Returns the capacity of each role, by `str(role)`."""
    # A reward model has a learner too, but that has ended before the policies' main stage.
    policy_learners = [role for role in roles if role.kind == "learner" and role.is_policy]
    all_trained_parameters = sum(learner.shape.trained_parameters for learner in policy_learners)
    capacities = {}
    for role in roles:
        nodes = hardware.nodes_for(role.ray_resources)
        gpu_gb = smallest_if_all_known([node.gpu_memory_gb for node in nodes])
        if not gpu_gb:
            raise UsageError(
                f"Cannot learn how much memory the GPUs for the {role} have, from nvidia-smi or from Ray's "
                "accelerator type. Give it in GB, such as gpu_memory_gb=80."
            )
        role_settings = role.model_settings.learner if role.kind == "learner" else role.model_settings
        nodes_with_smallest_gpus = [node for node in nodes if node.gpu_memory_gb == gpu_gb]

        host_gb_for_all_roles = min(node.host_gb or math.inf for node in nodes) * HOST_FILL
        # Ray may put all the policies' learners on one node, so they divide its host memory by their sizes.
        host_share = 1.0
        if role.is_policy and all_trained_parameters:
            host_share = role.shape.trained_parameters / all_trained_parameters

        capacities[str(role)] = Capacity(
            gpu_gb=gpu_gb,
            gpu_kind=identify_gpu_kind(gpu_gb, role_settings.accelerator, nodes_with_smallest_gpus),
            gpus_per_node=max(node.gpus for node in nodes),
            host_gb_for_role=host_gb_for_all_roles * host_share,
            host_gb_for_all_roles=host_gb_for_all_roles,
        )
    return capacities


def allocated_gb_per_rank(role: SizedRole, capacity: Capacity) -> float:
    """Returns the memory that one rank takes on its GPU. vLLM takes all of its utilization, even if it needs less."""
    if is_sized_by_utilization(role):
        return capacity.gpu_gb * vllm_utilization(role) + gb_outside_utilization(role)
    return peak_memory_per_rank(role).total_gb


def offloaded_gb_per_node(role: SizedRole, capacity: Capacity) -> float:
    """Returns the host memory that a learner takes on the node that has most of its workers. Other roles take none."""
    if role.kind != "learner":
        return 0
    workers_on_node = min(role.workers_or_replicas, capacity.gpus_per_node)
    return offloaded_bytes_per_worker(role) * workers_on_node / GB


def offload_fits_on_host(role: SizedRole, capacity: Capacity) -> bool:
    """Returns whether a node's host memory has room for what the role offloads."""
    return offloaded_gb_per_node(role, capacity) <= capacity.host_gb_for_role


def kv_cache_gb(role: SizedRole, capacity: Capacity) -> float:
    """Returns the size of an engine's KV cache on each of its GPUs."""
    return allocated_gb_per_rank(role, capacity) - gb_without_kv_cache(role)


def gb_without_kv_cache(role: SizedRole) -> float:
    """Returns the memory that an engine needs for everything but its KV cache."""
    estimate = peak_memory_per_rank(role)
    return estimate.total_gb - estimate.gb_by_part["cache"]


def is_sized_by_utilization(role: SizedRole) -> bool:
    """Returns whether the role is vLLM with no fixed cache size. With a fixed size, vLLM takes only what it needs."""
    return role.is_vllm and not fixed_cache_bytes(role)


def vllm_utilization(role: SizedRole) -> float:
    """Returns the `gpu_memory_utilization` that vLLM gets. A value in `engine_kwargs` overrides the model's setting."""
    model = role.model_settings
    return float(model.engine_kwargs.get("gpu_memory_utilization") or model.gpu_memory_utilization)


def gb_outside_utilization(role: SizedRole) -> float:
    """Returns the memory that vLLM takes on top of its utilization.

    vLLM measures its memory at start-up. That misses its runtime overhead, such as the CUDA context, most of which is
    allocated before the measurement. It also misses the buffers in which new weights arrive from the learner.
    """
    gb_by_part = peak_memory_per_rank(role).gb_by_part
    return gb_by_part["runtime"] + gb_by_part.get("buffers", 0)


def is_sized_by_pinned_utilization(role: SizedRole) -> bool:
    """Returns whether a utilization that the plan may not change decides how much memory the role takes."""
    return is_sized_by_utilization(role) and _is_utilization_pinned(role)


def has_preset_vllm_memory(role: SizedRole) -> bool:
    """Returns whether the role is vLLM, with settings that already say how much memory it is to take."""
    if not role.is_vllm:
        return False
    return bool(fixed_cache_bytes(role)) or _is_utilization_pinned(role)


def _is_utilization_pinned(role: SizedRole) -> bool:
    pinned_engine_kwargs = role.pinned_settings.get("engine_kwargs", {})
    return "gpu_memory_utilization" in role.pinned_settings or "gpu_memory_utilization" in pinned_engine_kwargs
