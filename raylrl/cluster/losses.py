"""Nodes that have gone, or are about to."""

import asyncio

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ANSWER_S = 60


async def is_node_lost(node: str | None) -> bool:
    """By asking it: a process's peers see it go well before Ray declares its node dead."""
    if node in (None, ray.get_runtime_context().get_node_id()):
        return False
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        await asyncio.wait_for(ray.remote(num_cpus=0, scheduling_strategy=there)(lambda: None).remote(), ANSWER_S)
    except (RayError, TimeoutError):
        return True
    return False


def draining_nodes() -> set[str]:
    """Those that have had notice, as of a spot pre-emption. Ray places nothing new on them."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def node_name(node: str) -> str:
    address = next((it["NodeManagerAddress"] for it in ray.nodes() if it["NodeID"] == node), "an unknown address")
    return f"node {node[:8]} at {address}"
