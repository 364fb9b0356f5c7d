"""The GPUs that a plan may use: those that are declared, this machine's, or a Ray cluster's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raylrl.cluster.connection import is_attached
from raylrl.cluster.gpu_memory import host_gb, local_cards_gb, smallest, with_sizes
from raylrl.cluster.nodes import Inventory, Node, free_room, inventory
from raylrl.cluster.placement import shortfall, suits
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.infrastructure import ClusterSettings
from raylrl.config.resolve import GPUS_NEEDED
from raylrl.config.settings import Settings
from raylrl.errors import UsageError

USUAL_GPUS_PER_NODE = 8
MAX_UNSEEN_NODES = 64  # How far a plan may count on nodes of which nothing is known.


@dataclass(frozen=True)
class Hardware:
    inventory: Inventory
    gpus: int
    """The most that a plan may claim."""
    is_cluster: bool = False
    """Whether the nodes are Ray's, whose CPUs, labels and accelerators decide where a role can go."""

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        return [it for it in self.inventory.nodes if it.gpus and (it.id or self.inventory.may_start > 0)]

    @property
    def is_one_node(self) -> bool:
        up = sum(bool(it.id) for it in self.gpu_nodes)
        return up + min(len(self.gpu_nodes) - up, self.inventory.may_start) == 1

    def nodes_for(self, role: Resources) -> list[Node]:
        """The nodes that Ray may put the role on. If there is none, all, so that `shortfall` is the one to say why."""
        return [it for it in self.gpu_nodes if self.is_cluster and suits(it, role)] or self.gpu_nodes

    def shortfall(self, resources: Sequence[Resources]) -> str | None:
        if not self.is_cluster:
            resources = [replace(it, bundle={"CPU": 0, "GPU": it.gpus}, labels={}) for it in resources if it.gpus]
        return shortfall(resources, self.inventory)


def hardware_choices(settings: Settings, resources: Sequence[Resources]) -> list[Hardware]:
    """From the cheapest to the largest. A plan takes the first that it fits. `resources` are for the error messages."""
    declared = settings.cluster
    if declared.describes_gpus:  # Nothing is looked up, so that these words give one plan wherever they are typed.
        return [_alike(declared.gpus or 0, Node({"GPU": USUAL_GPUS_PER_NODE}), declared)]
    found = found_hardware()
    wanted = declared.gpus or max(GPUS_NEEDED[settings.profile], 1)
    is_all_known = found.inventory.is_whole and not declared.wait_for_nodes
    if not is_all_known or (not found.gpus and declared.gpu_memory_gb):
        return _with_unseen_nodes(found, wanted, declared)
    if not found.gpus or found.gpus < (declared.gpus or 0):
        raise UsageError(_too_few(found, declared, resources))
    whole = replace(found.inventory, nodes=[_as_declared(it, declared) for it in found.inventory.nodes])
    inventories = [whole]
    if found.is_cluster and (idle := _idle_part(whole)) != whole and idle.most("GPU") >= wanted:
        inventories.insert(0, idle)  # To count another job's GPUs would be to wait for them, or to start as many.
    return [
        Hardware(it, declared.gpus or int(it.most("GPU")), found.is_cluster)
        for each in inventories
        for it in _growing(each, wanted)
    ]


def found_hardware() -> Hardware:
    """This machine or the attached cluster, with all the nodes that an autoscaler could bring."""
    if is_attached():
        nodes = with_sizes(inventory())
        return Hardware(nodes, int(nodes.most("GPU")), is_cluster=True)
    cards = local_cards_gb()
    machine = Node({"GPU": len(cards), "CPU": 1}, id="local", card_gb=smallest(cards), host_gb=host_gb())
    return Hardware(Inventory([machine]), len(cards))


def _growing(whole: Inventory, wanted: int) -> list[Inventory]:
    """Nodes cost money, so the first starts only those that `wanted` GPUs take, and each later one a few more."""
    most = min(whole.may_start, sum(not it.id for it in whole.nodes))
    counts = [next((it for it in range(most) if replace(whole, may_start=it).most("GPU") >= wanted), most)]
    while counts[-1] < most:
        counts.append(min(counts[-1] + max(counts[-1] // 8, 1), most))
    return [replace(whole, may_start=it) for it in counts]


def _idle_part(whole: Inventory) -> Inventory:
    free = {it.id: it.gpus for it in free_room().nodes}
    nodes = [
        replace(it, resources=it.resources | {"GPU": free.get(it.id, 0)}) if it.id and it.gpus else it
        for it in whole.nodes
    ]
    return replace(whole, nodes=nodes)


def _with_unseen_nodes(found: Hardware, wanted: int, declared: ClusterSettings) -> list[Hardware]:
    """Nodes that are yet to come are taken to be like the one with the smallest cards so far."""
    sample = min(found.gpu_nodes, key=lambda it: it.card_gb or math.inf, default=Node({"GPU": USUAL_GPUS_PER_NODE}))
    if declared.gpus:
        return [_alike(declared.gpus, sample, declared)]
    first, step = max(wanted, sum(it.gpus for it in found.gpu_nodes if it.id)), declared.gpus_per_node or sample.gpus
    further = range((first // step + 1) * step, MAX_UNSEEN_NODES * step + 1, step)
    return [_alike(it, sample, declared) for it in (first, *further)]


def _alike(gpus: int, sample: Node, declared: ClusterSettings) -> Hardware:
    sample, each = _as_declared(sample, declared), declared.gpus_per_node or sample.gpus
    nodes = [
        replace(sample, resources={"GPU": min(each, gpus - first), "CPU": 1}, id=f"declared-{first}")
        for first in range(0, gpus, each)
    ]
    return Hardware(Inventory(nodes), gpus)


def _as_declared(node: Node, declared: ClusterSettings) -> Node:
    card_gb, node_gb = declared.gpu_memory_gb or node.card_gb, declared.host_memory_gb or node.host_gb
    return replace(node, card_gb=card_gb, host_gb=node_gb)


def _too_few(found: Hardware, declared: ClusterSettings, resources: Sequence[Resources]) -> str:
    has = f"this {'cluster' if found.is_cluster else 'machine'} has {found.gpus or 'none'}"
    if declared.gpus:
        return f"cluster.gpus is {declared.gpus}, and {has}. To plan for others, give their size: gpu_memory_gb=80."
    listed = ", ".join(f"{it.role} {total_gpus([it]):g}" for it in resources if it.gpus)
    return (
        f"These settings need GPUs ({listed}), and {has}. Choose profile=cpu, or submit the job to a cluster with "
        "GPUs. To see a plan for those, add such words as gpus=8 gpu_memory_gb=80 to `raylrl check`."
    )
