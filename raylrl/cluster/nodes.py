"""Lists the nodes that a Ray cluster has, and those that its autoscaler could bring.

Ray does not publish its autoscaler's node types, so they are read where the autoscaler itself reads them.
Ray is imported only inside functions, since commands that merely check settings import this file too.
"""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import yaml

LOST_AFTER_S = 60  # A node that runs no task within this time counts as lost.
NODE_QUERY_TIMEOUT_S = 60
MAX_NODES = 1000  # The inventory lists at most this many nodes, since KubeRay's default limit is two billion.
HEAD_NODE_RESOURCE = "node:__internal_head__"  # The resource that Ray gives to the head node alone.
HEAD_NODE_SHARE = 0.001  # A task asks for this much of that resource in order to run on the head node.
ID_CHARACTERS_SHOWN = 8


@dataclass(frozen=True)
class Node:
    resources: dict[str, float]
    """Ray's resources, such as "CPU" and "GPU", with the amount of each."""
    labels: dict[str, str] = field(default_factory=dict)
    id: str | None = None
    """Ray's id of the node, or None for a node that is not up but could be started."""
    gpu_memory_gb: float | None = None
    """The memory of its smallest GPU, where that has been found out."""
    host_gb: float | None = None
    """The memory of its host, where that has been found out."""

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))


@dataclass(frozen=True)
class Inventory:
    """The nodes that a run could use."""

    nodes: list[Node]
    """The nodes that are up, and an entry for each further node of each type that an autoscaler could start."""
    max_to_start: int = 0
    """How many of the nodes that are not up may be started in all, whatever their types."""
    lists_all_nodes: bool = True
    """False if an autoscaler could bring nodes of which nothing is known."""

    def max_total(self, resource: str) -> float:
        """Returns the most of a resource that the cluster can have, if it starts the nodes that are richest in it."""
        on_live_nodes = [node.resources.get(resource, 0) for node in self.nodes if node.id]
        on_startable_nodes = [node.resources.get(resource, 0) for node in self.nodes if not node.id]
        on_startable_nodes.sort(reverse=True)
        return sum(on_live_nodes) + sum(on_startable_nodes[: self.max_to_start])


async def is_node_lost(node: str | None) -> bool:
    """Returns whether the node with this id is gone.

    This tries to run a task on the node. Ray's own list of nodes would not do, as a caller sees a process die well
    before Ray declares the node dead.
    """
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if node is None or node == ray.get_runtime_context().get_node_id():
        return False
    on_that_node = NodeAffinitySchedulingStrategy(node, soft=False)
    empty_task = ray.remote(num_cpus=0, scheduling_strategy=on_that_node)(lambda: None)
    try:
        await asyncio.wait_for(empty_task.remote(), LOST_AFTER_S)
    except (RayError, TimeoutError):
        return True
    return False


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes that are about to go, as in a spot preemption. Ray places nothing new on them."""
    from ray._private.state import state  # `ray.nodes()` does not say which nodes are draining.

    return set(state.get_draining_nodes())


def node_name(node: str) -> str:
    """Returns how messages name the node with this id, as in "node 1a2b3c4d at 10.0.0.7"."""
    import ray

    address_by_id = {record["NodeID"]: record["NodeManagerAddress"] for record in ray.nodes()}
    return f"node {node[:ID_CHARACTERS_SHOWN]} at {address_by_id.get(node, 'an unknown address')}"


def unclaimed_inventory() -> Inventory:
    """Returns the nodes that are up, each with only the resources that no job holds."""
    return Inventory(live_nodes(only_free=True))


def live_nodes(*, only_free: bool = False) -> list[Node]:
    """Returns the nodes that are up and not about to go. With `only_free`, each has only its unclaimed resources."""
    import ray
    from ray._private.state import available_resources_per_node

    free_by_id = available_resources_per_node() if only_free else {}
    draining_ids = draining_nodes()
    nodes = []
    for record in ray.nodes():
        node_id = record["NodeID"]
        if record["Alive"] and node_id not in draining_ids:
            resources = free_by_id.get(node_id, {}) if only_free else record["Resources"]
            nodes.append(Node(resources, record["Labels"], node_id))
    return nodes


def cluster_inventory() -> Inventory:
    """Returns the nodes of the connected cluster, with those that its autoscaler could bring."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    live = live_nodes()
    context = ray.get_runtime_context()
    session = context.get_session_name()
    is_on_head = any(node.id == context.get_node_id() and HEAD_NODE_RESOURCE in node.resources for node in live)
    if is_on_head:
        config = autoscaler_config(session)
    else:
        config_on_head = ray.remote(num_cpus=0, resources={HEAD_NODE_RESOURCE: HEAD_NODE_SHARE})(autoscaler_config)
        config = ray.get(config_on_head.remote(session), timeout=NODE_QUERY_TIMEOUT_S)
    if config is None:  # The cluster has no autoscaler.
        return Inventory(live)

    worker_ids = {node.id for node in live if HEAD_NODE_RESOURCE not in node.resources}
    # The autoscaler's view of the cluster has the type of each node. Reading it takes Ray's private client of the GCS.
    gcs_client = ray._private.worker.global_worker.gcs_client
    node_states = get_cluster_resource_state(gcs_client).node_states
    running_by_type = Counter(state.ray_node_type_name for state in node_states if state.node_id.hex() in worker_ids)
    return with_node_types(live, running_by_type, config)


def with_node_types(live: list[Node], running: Counter[str], config: dict[str, Any]) -> Inventory:
    """Returns the `live` nodes, together with those that an autoscaler with this `config` could still start.

    `running` counts the worker nodes that are up, by the name of their type.
    """
    may_start = min(config.get("max_workers", MAX_NODES), MAX_NODES) - running.total()
    startable_nodes = []
    for type_name, node_type in config.get("available_node_types", {}).items():
        if type_name == config.get("head_node_type"):
            continue
        may_start_of_type = node_type.get("max_workers", MAX_NODES) - running[type_name]
        for _ in range(min(may_start_of_type, may_start)):
            resources = {name: float(amount) for name, amount in node_type.get("resources", {}).items()}
            startable_nodes.append(Node(resources, node_type.get("labels") or {}))
    # A type may declare no resources, and leave them to be detected when a node starts.
    lists_all_nodes = bool(config) and all(node.resources for node in startable_nodes)
    return Inventory(live + startable_nodes, may_start, lists_all_nodes)


def autoscaler_config(session: str) -> dict[str, Any] | None:
    """Returns the settings of this Ray session's autoscaler: {} if they cannot be read, and None if there is none.

    It must run on the head node.
    """
    try:
        # Under KubeRay, the head starts with this option if the autoscaler runs in a container of its own.
        if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
            return _kuberay_autoscaler_config()
        return _config_of_autoscaler_process(session)
    except Exception:  # The errors of Kubernetes, YAML and the file system share no other base class.
        return {}


def _kuberay_autoscaler_config() -> dict[str, Any]:
    """Returns the settings that KubeRay's autoscaler derives from the RayCluster object in Kubernetes."""
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    produce_config = AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"])
    return dict(produce_config())


def _config_of_autoscaler_process(session: str) -> dict[str, Any] | None:
    """Returns the contents of the file that the session's autoscaler was started with, or None if none is running."""
    for process in psutil.process_iter(["cmdline"]):
        options = {}
        for word in process.info["cmdline"] or []:
            option, _, value = word.partition("=")
            options[option] = value
        config_file = options.get("--autoscaling-config")
        # Several clusters may run on one machine. The folder of an autoscaler's logs has its session's name in it.
        if config_file and session in options.get("--logs-dir", ""):
            path = Path(process.cwd()) / Path(config_file).expanduser()
            return dict(yaml.safe_load(path.read_text("utf-8")))
    return None
