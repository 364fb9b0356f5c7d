"""Works out which GPUs the memory plan may use: those that the settings declare, this machine's, or a Ray cluster's.

The plan chooses each role's GPUs and sizes before a run starts. The `cluster.*` settings, here called `declared`, may
describe hardware in place of, or in addition to, what is found.

A "role" is a group of processes with one purpose, such as a learner or a model's engines. Its `Resources` say what
each of those processes needs. An `Inventory` lists the nodes that are up, which have an `id`, and the nodes that an
autoscaler could start, which have none. Its `max_total("GPU")` counts the GPUs that are up, and those of up to
`max_to_start` further nodes. A node's `gpu_memory_gb` is the memory of its smallest GPU. The "profile" is a preset of
model sizes: cpu, gpu or paper.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raylrl.cluster.connection import connect_if_cluster_runs
from raylrl.cluster.gpu_memory import local_gpu_sizes_gb, local_host_memory_gb, smallest_if_all_known, with_memory_sizes
from raylrl.cluster.nodes import Inventory, Node, cluster_inventory, unclaimed_inventory
from raylrl.cluster.placement import describe_shortfall, node_suits_role
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.infrastructure import ClusterSettings
from raylrl.config.resolve import GPUS_NEEDED_BY_PROFILE
from raylrl.config.settings import Settings
from raylrl.errors import UsageError

USUAL_GPUS_PER_NODE = 8
MAX_UNSEEN_NODES = 64  # A plan counts on at most this many nodes of which nothing is known.
GROWTH_DIVISOR = 8  # Each larger choice of hardware starts an eighth more nodes than the last, and at least one more.


@dataclass(frozen=True)
class Hardware:
    """One set of nodes that a plan can be made for."""

    inventory: Inventory
    gpus: int
    """The most GPUs that the plan may claim."""
    is_cluster: bool = False
    """Whether the nodes are Ray's, so that their CPUs, labels and accelerators decide where a role can go."""

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        """The nodes with GPUs that are up, or that may be started."""
        may_start_any = self.inventory.max_to_start > 0
        return [node for node in self.inventory.nodes if node.gpus and (node.id or may_start_any)]

    @property
    def is_one_node(self) -> bool:
        """Whether all the GPUs that can be had are on a single node."""
        live_count = len([node for node in self.gpu_nodes if node.id])
        startable_count = min(len(self.gpu_nodes) - live_count, self.inventory.max_to_start)
        return live_count + startable_count == 1

    def nodes_for(self, role: Resources) -> list[Node]:
        """Returns the GPU nodes that the role may be put on.

        If no node suits the role, all are returned. Planning then goes on, and the later check for room says what is
        wrong.
        """
        if not self.is_cluster:
            return self.gpu_nodes
        suitable_nodes = [node for node in self.gpu_nodes if node_suits_role(node, role)]
        return suitable_nodes or self.gpu_nodes

    def describe_shortfall(self, resources: Sequence[Resources]) -> str | None:
        """Returns a sentence on the first role that finds no room, or None. Outside a cluster, only GPUs count."""
        if not self.is_cluster:
            # A role's `bundle` is the Ray resources that it asks for, and its `labels` restrict it to certain nodes.
            gpu_roles = [role for role in resources if role.gpus_per_process]
            resources = [
                replace(role, bundle={"CPU": 0, "GPU": role.gpus_per_process}, labels={}) for role in gpu_roles
            ]
        return describe_shortfall(resources, self.inventory)


def hardware_choices(settings: Settings, resources: Sequence[Resources]) -> list[Hardware]:
    """Returns the choices of hardware, from the cheapest to the largest. The plan uses the first that the run fits.

    `resources` are the roles' needs. They are used only in the error about too few GPUs.
    """
    declared = settings.cluster
    # If the settings give both the number and the size of the GPUs, nothing is looked up. The same settings then give
    # the same plan on any machine.
    if declared.gives_gpu_count_and_memory:
        return [_hardware_with_nodes_like(declared.gpus or 0, _usual_node(), declared)]

    present = find_hardware()
    wanted_gpus = declared.gpus or max(GPUS_NEEDED_BY_PROFILE[settings.profile], 1)
    # Unknown nodes may come from an autoscaler that does not list them, or may join while the run waits for nodes.
    are_all_nodes_known = present.inventory.lists_all_nodes and not declared.wait_for_nodes
    plans_for_absent_gpus = not present.gpus and declared.gpu_memory_gb
    if not are_all_nodes_known or plans_for_absent_gpus:
        return _choices_with_unseen_nodes(present, wanted_gpus, declared)
    if not present.gpus or present.gpus < (declared.gpus or 0):
        raise UsageError(_too_few_gpus_message(present, declared, resources))

    all_nodes = replace(
        present.inventory, nodes=[_with_declared_sizes(node, declared) for node in present.inventory.nodes]
    )
    inventories = [all_nodes]
    if present.is_cluster:
        # The idle GPUs are tried first. A plan that counted on GPUs which another Ray job holds would have to wait for
        # that job, or have the autoscaler start as many more.
        idle_part = _with_only_idle_gpus(all_nodes)
        if idle_part != all_nodes and idle_part.max_total("GPU") >= wanted_gpus:
            inventories.insert(0, idle_part)

    choices = []
    for largest in inventories:
        for candidate in _with_more_and_more_nodes(largest, wanted_gpus):
            usable_gpus = declared.gpus or int(candidate.max_total("GPU"))
            choices.append(Hardware(candidate, usable_gpus, present.is_cluster))
    return choices


def find_hardware() -> Hardware:
    """Returns the running cluster, with all the nodes that its autoscaler could bring, or else this machine."""
    if connect_if_cluster_runs():
        nodes = with_memory_sizes(cluster_inventory())
        return Hardware(nodes, int(nodes.max_total("GPU")), is_cluster=True)
    gpu_sizes_gb = local_gpu_sizes_gb()
    gpu_count = len(gpu_sizes_gb)
    # Outside a cluster only GPUs are counted. The node still lists a CPU, as a node without any suits no role.
    machine = Node(
        {"GPU": gpu_count, "CPU": 1},
        id="local",
        gpu_memory_gb=smallest_if_all_known(gpu_sizes_gb),
        host_gb=local_host_memory_gb(),
    )
    return Hardware(Inventory([machine]), gpu_count)


def _with_more_and_more_nodes(largest: Inventory, wanted_gpus: int) -> list[Inventory]:
    """Returns copies of `largest` that may start ever more of its nodes, up to all that it may start.

    Nodes cost money, so the first copy starts only as many as it takes to have `wanted_gpus`.
    """
    startable_nodes = [node for node in largest.nodes if not node.id]
    most_to_start = min(largest.max_to_start, len(startable_nodes))
    count = 0
    while count < most_to_start and replace(largest, max_to_start=count).max_total("GPU") < wanted_gpus:
        count += 1

    inventories = [replace(largest, max_to_start=count)]
    while count < most_to_start:
        growth = max(count // GROWTH_DIVISOR, 1)
        count = min(count + growth, most_to_start)
        inventories.append(replace(largest, max_to_start=count))
    return inventories


def _with_only_idle_gpus(all_nodes: Inventory) -> Inventory:
    """Returns the inventory with only the GPUs that no Ray job holds."""
    free_gpus_by_id = {node.id: node.gpus for node in unclaimed_inventory().nodes}
    nodes = []
    for node in all_nodes.nodes:
        if node.id and node.gpus:
            node = replace(node, resources=node.resources | {"GPU": free_gpus_by_id.get(node.id, 0)})
        nodes.append(node)
    return replace(all_nodes, nodes=nodes)


def _choices_with_unseen_nodes(present: Hardware, wanted_gpus: int, declared: ClusterSettings) -> list[Hardware]:
    """Returns choices that count on nodes which are yet to come, each with one more full node than the last.

    Those nodes are taken to be like the known node with the smallest GPUs.
    """
    example_node = min(present.gpu_nodes, key=lambda node: node.gpu_memory_gb or math.inf, default=_usual_node())
    if declared.gpus:
        return [_hardware_with_nodes_like(declared.gpus, example_node, declared)]

    live_gpus = sum(node.gpus for node in present.gpu_nodes if node.id)
    fewest_gpus = max(wanted_gpus, live_gpus)
    gpus_per_node = declared.gpus_per_node or example_node.gpus
    choices = [_hardware_with_nodes_like(fewest_gpus, example_node, declared)]
    for node_count in range(fewest_gpus // gpus_per_node + 1, MAX_UNSEEN_NODES + 1):
        choices.append(_hardware_with_nodes_like(node_count * gpus_per_node, example_node, declared))
    return choices


def _usual_node() -> Node:
    """Returns the node that is assumed when nothing is known about the real nodes."""
    return Node({"GPU": USUAL_GPUS_PER_NODE})


def _hardware_with_nodes_like(gpus: int, example_node: Node, declared: ClusterSettings) -> Hardware:
    """Returns made-up hardware with `gpus` in all, on nodes like `example_node`. The last node may have fewer."""
    gpus_per_node = declared.gpus_per_node or example_node.gpus
    example_node = _with_declared_sizes(example_node, declared)
    nodes = []
    for first_gpu in range(0, gpus, gpus_per_node):
        gpus_on_node = min(gpus_per_node, gpus - first_gpu)
        nodes.append(replace(example_node, resources={"GPU": gpus_on_node, "CPU": 1}, id=f"declared-{first_gpu}"))
    return Hardware(Inventory(nodes), gpus)


def _with_declared_sizes(node: Node, declared: ClusterSettings) -> Node:
    """Returns the node with the memory sizes that the settings give, in place of those that were found."""
    return replace(
        node,
        gpu_memory_gb=declared.gpu_memory_gb or node.gpu_memory_gb,
        host_gb=declared.host_memory_gb or node.host_gb,
    )


def _too_few_gpus_message(present: Hardware, declared: ClusterSettings, resources: Sequence[Resources]) -> str:
    place = "cluster" if present.is_cluster else "machine"
    what_there_is = f"this {place} has {present.gpus or 'none'}"
    if declared.gpus:
        return (
            f"cluster.gpus is {declared.gpus}, and {what_there_is}. "
            "To plan for others, give their size: gpu_memory_gb=80."
        )
    needs = ", ".join(f"{role.display_name} {total_gpus([role]):g}" for role in resources if role.gpus_per_process)
    return (
        f"These settings need GPUs ({needs}), and {what_there_is}. Choose profile=cpu, or submit the job to a cluster "
        "with GPUs. To see a plan for those, add such words as gpus=8 gpu_memory_gb=80 to `raylrl check`."
    )
