"""The memory of a node's GPUs and of its host. Sizes are in GB of 2**30 bytes."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace

from raylrl.cluster.nodes import ASK_TIMEOUT_S, Inventory, Node

GB = 2**30  # As GPUs are sold: an "80 GB" card has about 80 of these.
# What a card of each of Ray's accelerator types reports. "A100" and "V100" are missing, as each comes in two sizes.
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


def local_cards_gb() -> list[float | None]:
    """The memory of each GPU in CUDA_VISIBLE_DEVICES, or None where it is unknown. Starts neither Ray nor CUDA."""
    return _visible_cards_gb(os.environ.get("CUDA_VISIBLE_DEVICES"))


def host_gb() -> float:
    """This machine's memory, or its container's limit."""
    from ray._common.utils import get_system_memory

    return get_system_memory() / GB


def smallest(sizes: list[float | None]) -> float | None:
    """None if any is unknown."""
    known = [it for it in sizes if it]
    return min(known) if known and len(known) == len(sizes) else None


def with_sizes(inventory: Inventory) -> Inventory:
    """A GPU node that is up is asked. Any other is taken to be like one of its accelerator type."""
    nodes = _asked(inventory.nodes)
    by_type = ACCELERATOR_GB | {kind: it.card_gb for it in nodes if it.card_gb and (kind := _accelerator(it))}
    sized = [
        replace(
            it,
            card_gb=it.card_gb or by_type.get(_accelerator(it)),
            host_gb=it.host_gb or it.resources.get("memory", 0) / GB or None,
        )
        for it in nodes
    ]
    return replace(inventory, nodes=sized)


def _asked(nodes: list[Node]) -> list[Node]:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ask = ray.remote(num_cpus=0)(_own_sizes)
    calls = {
        it.id: ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(it.id, soft=False)).remote()
        for it in nodes
        if it.id and it.gpus
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=ASK_TIMEOUT_S)
    answers: dict[str | None, dict[str, float | None]] = {}
    for node, call in calls.items():
        with suppress(RayError):  # Its accelerator type may still tell.
            answers[node] = ray.get(call, timeout=0)
    return [replace(it, **answers.get(it.id, {})) for it in nodes]  # type: ignore[arg-type]


def _own_sizes() -> dict[str, float | None]:
    # Ray may hide all GPUs from a task that claims none, by an empty list.
    cards = _visible_cards_gb(os.environ.get("CUDA_VISIBLE_DEVICES") or None)
    return {"card_gb": smallest(cards), "host_gb": host_gb()}


def _accelerator(node: Node) -> str:
    return next((it.partition(":")[2] for it in node.resources if it.startswith("accelerator_type:")), "")


def _visible_cards_gb(visible: str | None) -> list[float | None]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False).stdout
    rows = [row for line in listing.splitlines() if len(row := line.split(", ")) == 3 and row[0].isdigit()]
    cards = {(index, uuid): int(mib) / 1024 if mib.isdigit() else None for index, uuid, mib in rows}
    if visible is None:
        return list(cards.values())
    found: list[float | None] = []
    for name in map(str.strip, visible.split(",")):
        named = [gb for (index, uuid), gb in cards.items() if name == index or (name and uuid.startswith(name))]
        if not named and not name.startswith("MIG-"):
            break  # CUDA, too, reads the list only as far as its first entry that names no GPU.
        found.append(named[0] if named else None)
    return found
