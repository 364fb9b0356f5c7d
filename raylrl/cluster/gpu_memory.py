"""Finds out how much memory the GPUs and the hosts of a cluster have, for the memory plan.

Sizes are in GB of 2**30 bytes. Nothing here starts CUDA: the sizes come from `nvidia-smi`.

The "memory plan" chooses how many GPUs each part of a run gets. An `Inventory` lists the nodes that are up, which
have an `id`, and the nodes that an autoscaler could start, which have none.
"""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from raylrl.cluster.nodes import NODE_QUERY_TIMEOUT_S, Inventory, Node

GB = 2**30  # This is how GPUs are sold: an "80 GB" GPU has about 80 of these.
MIB_PER_GB = 1024
NVIDIA_SMI_TIMEOUT_S = 60
ACCELERATOR_PREFIX = "accelerator_type:"  # Ray gives a node with H100s the resource "accelerator_type:H100".
# The memory of a GPU of each of Ray's accelerator types. "A100" and "V100" are missing, as each comes in two sizes.
ACCELERATOR_GB = {
    "T4": 15.0,
    "L4": 22.5,
    "A10G": 22.5,
    "A100-40G": 40.0,
    "L40S": 45.0,
    "H100": 79.6,
    "A100-80G": 80.0,
    "H200": 140.4,
    "B200": 179.0,
}


class _ListedGpu(NamedTuple):
    """One line of what `nvidia-smi` prints."""

    number: str
    uuid: str
    memory_gb: float | None


def local_gpu_sizes_gb() -> list[float | None]:
    """Returns the memory of each GPU that CUDA_VISIBLE_DEVICES leaves this process, or None where it is unknown."""
    return _visible_gpu_sizes_gb(os.environ.get("CUDA_VISIBLE_DEVICES"))


def local_host_memory_gb() -> float:
    """Returns this machine's memory, or its container's limit."""
    from ray._common.utils import get_system_memory  # Unlike psutil, this takes a container's limit into account.

    return get_system_memory() / GB


def smallest_if_all_known(sizes: list[float | None]) -> float | None:
    """Returns the smallest of the sizes, or None if there is none or any is unknown."""
    known_sizes = [size for size in sizes if size]
    if not known_sizes or len(known_sizes) < len(sizes):
        return None
    return min(known_sizes)


def with_memory_sizes(inventory: Inventory) -> Inventory:
    """Returns the inventory with each node's GPU memory and host memory filled in, as far as they can be found.

    Each GPU node that is up is asked for its sizes. Any other node is assumed to have the same GPUs as a node of its
    accelerator type that did answer. If there is no such node, `ACCELERATOR_GB` gives the size.
    """
    nodes = _with_reported_sizes(inventory.nodes)
    gb_by_accelerator = dict(ACCELERATOR_GB)
    for node in nodes:
        accelerator = _accelerator(node)
        if accelerator and node.gpu_memory_gb:
            gb_by_accelerator[accelerator] = node.gpu_memory_gb

    sized_nodes = []
    for node in nodes:
        gpu_memory_gb = node.gpu_memory_gb or gb_by_accelerator.get(_accelerator(node))
        declared_host_gb = node.resources.get("memory", 0) / GB
        sized_nodes.append(replace(node, gpu_memory_gb=gpu_memory_gb, host_gb=node.host_gb or declared_host_gb or None))
    return replace(inventory, nodes=sized_nodes)


def _with_reported_sizes(nodes: list[Node]) -> list[Node]:
    """Returns `nodes`, with the sizes that each GPU node that is up reports about itself."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remote_sizes = ray.remote(num_cpus=0)(_sizes_of_this_node)
    answer_refs = {}
    for node in nodes:
        if node.id and node.gpus:
            on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
            answer_refs[node.id] = remote_sizes.options(scheduling_strategy=on_that_node).remote()
    ray.wait(list(answer_refs.values()), num_returns=len(answer_refs), timeout=NODE_QUERY_TIMEOUT_S)

    asked_nodes = []
    for node in nodes:
        if node.id in answer_refs:
            with suppress(RayError):  # A node that has not answered is later sized by its accelerator type.
                gpu_memory_gb, node_host_gb = ray.get(answer_refs[node.id], timeout=0)
                node = replace(node, gpu_memory_gb=gpu_memory_gb, host_gb=node_host_gb)
        asked_nodes.append(node)
    return asked_nodes


def _sizes_of_this_node() -> tuple[float | None, float]:
    """Returns the memory of this node's smallest GPU, and that of its host."""
    # Ray may hide all GPUs from a task that claims none, by setting the variable to "". That counts as unset here.
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") or None
    return smallest_if_all_known(_visible_gpu_sizes_gb(visible_devices)), local_host_memory_gb()


def _accelerator(node: Node) -> str:
    """Returns Ray's name for the node's type of GPU, or "" if it has none."""
    for resource in node.resources:
        if resource.startswith(ACCELERATOR_PREFIX):
            return resource.removeprefix(ACCELERATOR_PREFIX)
    return ""


def _visible_gpu_sizes_gb(visible_devices: str | None) -> list[float | None]:
    """Returns the memory of each GPU that a value of CUDA_VISIBLE_DEVICES names, or of all GPUs for None."""
    if not shutil.which("nvidia-smi"):
        return []
    gpus = _list_gpus()
    if visible_devices is None:
        return [gpu.memory_gb for gpu in gpus]

    sizes: list[float | None] = []
    for entry in visible_devices.split(","):
        name = entry.strip()  # A GPU's number, the start of its UUID, or a MIG partition's name.
        matches = [gpu for gpu in gpus if name and (name == gpu.number or gpu.uuid.startswith(name))]
        if matches:
            sizes.append(matches[0].memory_gb)
        elif name.startswith("MIG-"):
            sizes.append(None)  # The listing has only whole GPUs, so a partition's size is unknown.
        else:
            break  # CUDA, too, reads the list only as far as its first entry that names no GPU.
    return sizes


def _list_gpus() -> list[_ListedGpu]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_S, check=False).stdout
    gpus = []
    for line in listing.splitlines():
        fields = line.split(", ")
        if len(fields) != len(_ListedGpu._fields):  # `nvidia-smi` may print an error in place of the list.
            continue
        number, uuid, memory_mib = fields
        if number.isdigit():
            memory_gb = int(memory_mib) / MIB_PER_GB if memory_mib.isdigit() else None  # Or it is "[N/A]".
            gpus.append(_ListedGpu(number, uuid, memory_gb))
    return gpus
