"""The nodes that a cluster has, and those that its autoscaler could bring.

Ray does not publish its autoscaler's node types, so they are read where the autoscaler itself reads them.
"""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import yaml

ANSWER_S = 60
ASK_TIMEOUT_S = 60
MAX_NODES = 1000  # KubeRay's default limit is two billion.
HEAD = "node:__internal_head__"


async def is_node_lost(node: str | None) -> bool:
    """Tries to run a task on the node, as a process's peers see it die well before Ray declares its node dead."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if node in (None, ray.get_runtime_context().get_node_id()):
        return False
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        await asyncio.wait_for(ray.remote(num_cpus=0, scheduling_strategy=there)(lambda: None).remote(), ANSWER_S)
    except (RayError, TimeoutError):
        return True
    return False


def draining_nodes() -> set[str]:
    """The nodes that are about to go, as in a spot preemption. Ray places nothing new on them."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def node_name(node: str) -> str:
    import ray

    address = next((it["NodeManagerAddress"] for it in ray.nodes() if it["NodeID"] == node), "an unknown address")
    return f"node {node[:8]} at {address}"


@dataclass(frozen=True)
class Node:
    resources: dict[str, float]
    labels: dict[str, str] = field(default_factory=dict)
    id: str | None = None
    """None for one that could be started."""
    card_gb: float | None = None
    """The memory of its smallest GPU, where that has been found out."""
    host_gb: float | None = None

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))


@dataclass(frozen=True)
class Inventory:
    nodes: list[Node]
    may_start: int = 0
    """How many of the nodes that are not up may be started, whatever their types."""
    is_whole: bool = True
    """False if an autoscaler could bring nodes of which nothing is known."""

    def most(self, resource: str) -> float:
        further = sorted((node.resources.get(resource, 0) for node in self.nodes if not node.id), reverse=True)
        return sum(node.resources.get(resource, 0) for node in self.nodes if node.id) + sum(further[: self.may_start])


def free_room() -> Inventory:
    """What no job holds, on the nodes that are up."""
    return Inventory(live_nodes(only_free=True))


def live_nodes(*, only_free: bool = False) -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node

    free, leaving = available_resources_per_node() if only_free else {}, draining_nodes()
    return [
        Node(free.get(it["NodeID"], {}) if only_free else it["Resources"], it["Labels"], it["NodeID"])
        for it in ray.nodes()
        if it["Alive"] and it["NodeID"] not in leaving
    ]


def inventory() -> Inventory:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    live, context = live_nodes(), ray.get_runtime_context()
    session = context.get_session_name()
    if any(node.id == context.get_node_id() and HEAD in node.resources for node in live):
        config = autoscaler_config(session)
    else:
        on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(autoscaler_config)
        config = ray.get(on_head.remote(session), timeout=ASK_TIMEOUT_S)
    if config is None:
        return Inventory(live)
    ids = {node.id for node in live if HEAD not in node.resources}
    states = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client).node_states
    return with_node_types(live, Counter(it.ray_node_type_name for it in states if it.node_id.hex() in ids), config)


def with_node_types(live: list[Node], running: Counter[str], config: dict[str, Any]) -> Inventory:
    """`running` counts the workers that are up, by their type."""
    head, kinds = config.get("head_node_type"), config.get("available_node_types", {})
    may_start = min(config.get("max_workers", MAX_NODES), MAX_NODES) - running.total()
    further = [
        Node({name: float(amount) for name, amount in kind.get("resources", {}).items()}, kind.get("labels") or {})
        for name, kind in kinds.items()
        if name != head
        for _ in range(min(kind.get("max_workers", MAX_NODES) - running[name], may_start))
    ]
    return Inventory(live + further, may_start, is_whole=bool(config) and all(node.resources for node in further))


def autoscaler_config(session: str) -> dict[str, Any] | None:
    """Run it on the head node. None if there is no autoscaler, and empty if its settings cannot be read."""
    try:
        if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):  # It runs in a container of its own.
            from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

            return dict(
                AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"])()
            )
        for process in psutil.process_iter(["cmdline"]):
            options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or [])
            if session in options.get("--logs-dir", "") and (file := options.get("--autoscaling-config")):
                return dict(yaml.safe_load((Path(process.cwd()) / Path(file).expanduser()).read_text("utf-8")))
    except Exception:  # Kubernetes, YAML and the file system share no base class.
        return {}
    return None
