"""Works out whether a run's roles fit on the nodes, process by process, and waits for nodes if they do not yet.

A role is a set of like processes, such as a learner's workers or a model's engines. Its `Resources` give their count,
and the `bundle` of CPUs and GPUs that each needs on one node.

Ray can only be asked to place something, and then waits for ever if it cannot. It cannot say whether a run would fit on
nodes that are not up, or on declared hardware, nor which role would be left over. So the packing is simulated here.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.nodes import Inventory, Node, free_room, live_nodes
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RunError, UsageError

POLL_S = 0.5
FIRST_NOTICE_S = 2
NOTICE_EVERY_S = 60
SLACK = 1e-6  # For rounding, as fractions of a GPU or a CPU are added up.
# One of Ray's label selectors: "a", "!a", "in(a,b)" or "!in(a,b)".
SELECTOR = re.compile(r"(?P<negated>!?)(?:in\((?P<choices>.*)\)|(?P<single_choice>.*))")


@dataclass(frozen=True)
class _Shortfall:
    """A role that finds no room for some of its processes."""

    role: Resources
    placed_count: int
    cause: str

    @property
    def summary(self) -> str:
        return f"{self.role} has room for {self.placed_count} of its {self.role.count} processes"


def check_fit(resources: Sequence[Resources], inventory: Inventory, settings: Settings) -> bool:
    """Returns whether the roles are known to fit. It raises if they are known not to, and no more nodes will come."""
    lack = shortfall(resources, inventory)
    if not lack:  # A role's alternative takes its place at another stage of the run, and must fit too.
        lack = shortfall([role.alternative or role for role in resources], inventory)
    if lack and inventory.is_whole and not settings.cluster.wait_for_nodes:
        raise UsageError(
            f"{lack}, or choose a smaller profile. If further nodes are yet to join, set cluster.wait_for_nodes=true."
        )
    return not lack


async def wait_for_room(resources: Sequence[Resources], timeout_s: float) -> None:
    """Returns once the cluster has free room for all the roles. It reserves none of that room.

    While it waits, it asks for all the room as one placement group, so that the autoscaler starts every node at once.
    """
    import ray

    lack = _find_shortfall(resources, free_room())
    if not lack:
        return
    bundles = []
    label_selectors = []
    for role in resources:
        bundles += [role.bundle] * role.count
        label_selectors += [role.labels] * role.count
    group = ray.util.placement_group(bundles, bundle_label_selector=label_selectors)

    started_at = time.monotonic()
    next_notice_s = FIRST_NOTICE_S
    try:
        # Once Ray has placed the group, the group itself holds the room, which then does not show as free.
        while lack and ray.util.placement_group_table(group)["state"] != "CREATED":
            waited_s = time.monotonic() - started_at
            if waited_s > timeout_s:
                raise RunError(
                    f"After {timeout_s:g} s, {lack.summary}. `ray status` shows what the autoscaler is doing, and "
                    "what other jobs hold. To wait longer, raise timeouts.start_s."
                )
            if waited_s > next_notice_s:
                say(f"Waiting for nodes: {lack.summary}, on {len(live_nodes())} nodes so far.")
                next_notice_s += NOTICE_EVERY_S
            await asyncio.sleep(POLL_S)
            lack = _find_shortfall(resources, free_room())
    finally:
        ray.util.remove_placement_group(group)


def hardest_first(resources: Sequence[Resources], inventory: Inventory) -> list[Resources]:
    """Returns the roles in the order in which to place them.

    First come those that the fewest nodes suit, then those that need the most GPUs for one process, and then learners.
    """

    def ease_of_placing(role: Resources) -> tuple[int, float, bool]:
        suitable_nodes = [node for node in inventory.nodes if suits(node, role)]
        return len(suitable_nodes), -role.gpus, not role.learner

    return sorted(resources, key=ease_of_placing)


def shortfall(resources: Sequence[Resources], inventory: Inventory) -> str | None:
    """Returns a sentence, with no full stop, on the first role that finds no room and why. None if all find room."""
    lack = _find_shortfall(resources, inventory)
    if lack is None:
        return None
    return f"{lack.summary}: {lack.cause}. See {lack.role.setting}"


def _find_shortfall(resources: Sequence[Resources], inventory: Inventory) -> _Shortfall | None:
    """Places every process in a simulation, and returns the first role that is left over."""
    rooms = [_Room(node) for node in inventory.nodes]
    nodes_left_to_start = inventory.may_start
    for role in hardest_first(resources, inventory):
        suitable_rooms = [room for room in rooms if suits(room.node, role)]
        for placed_count in range(role.count):
            may_start_node = nodes_left_to_start > 0
            candidates = [room for room in suitable_rooms if (room.is_up or may_start_node) and room.holds(role)]
            if not candidates:
                suitable_nodes = [room.node for room in suitable_rooms]
                return _Shortfall(role, placed_count, _cause(role, resources, suitable_nodes, inventory))
            chosen = min(candidates, key=_Room.preference)
            if not chosen.is_up:
                nodes_left_to_start -= 1
            chosen.take(role)
    return None


class _Room:
    """What is still free on one node, in the simulation."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.is_up = node.id is not None
        self.cpus = node.resources.get("CPU", 0)
        # The free share of each GPU is tracked, as a process's fraction must lie within one GPU.
        whole_gpus, partial_gpu = divmod(node.resources.get("GPU", 0), 1)
        self.gpu_shares = [partial_gpu] + [1.0] * int(whole_gpus)

    def preference(self) -> tuple[bool, float, float]:
        """Returns a key that is lowest for the fullest node that is up, and after those for the largest that is not."""
        if self.is_up:
            return False, sum(self.gpu_shares), self.cpus
        return True, -sum(self.gpu_shares), -self.cpus

    def holds(self, role: Resources) -> bool:
        """Returns whether there is room for one more process of the role."""
        return self.cpus + SLACK >= role.bundle["CPU"] and len(self._gpus_with_room(role)) >= role.gpus

    def take(self, role: Resources) -> None:
        """Places one process of the role here, which starts the node if it is not up."""
        self.is_up = True
        self.cpus -= role.bundle["CPU"]
        gpus_needed = max(int(role.gpus), 1)
        for index in self._gpus_with_room(role)[:gpus_needed]:
            self.gpu_shares[index] -= _share_of_each_gpu(role)

    def _gpus_with_room(self, role: Resources) -> list[int]:
        needed_share = _share_of_each_gpu(role)
        return [index for index, free_share in enumerate(self.gpu_shares) if free_share + SLACK >= needed_share]


def _share_of_each_gpu(role: Resources) -> float:
    """Returns how much a process takes of each GPU that it is on: a fraction of one, or all of one or several."""
    return min(role.gpus, 1)


def suits(node: Node, role: Resources) -> bool:
    """Returns whether the node has CPUs, and the role's accelerator type and labels. Amounts are not compared.

    For a node that is not up, only what its type declares counts, as the autoscaler goes by that too.
    """
    needed_kinds = role.bundle.keys() - {"GPU"}
    present_kinds = {name for name, amount in node.resources.items() if amount}
    if not needed_kinds <= present_kinds:
        return False
    return all(_matches(node.labels.get(label), selector) for label, selector in role.labels.items())


def _matches(value: str | None, selector: str) -> bool:
    """Returns whether a node's value of a label, which is None if it lacks the label, satisfies the selector."""
    parts = SELECTOR.fullmatch(selector)
    assert parts is not None
    if parts["choices"] is None:
        is_chosen = value == parts["single_choice"]
    else:
        is_chosen = value in [choice.strip() for choice in parts["choices"].split(",")]
    return not is_chosen if parts["negated"] else is_chosen


def _cause(role: Resources, resources: Sequence[Resources], suitable: list[Node], inventory: Inventory) -> str:
    """Returns a clause on why `role` found no room on the `suitable` nodes, beside all the roles in `resources`."""
    if not suitable:
        if role.is_selective:
            return "no node has that accelerator or those labels, and no node type declares them"
        return "no node has a CPU to spare"

    any_node = "any such node" if role.is_selective else "any node"
    for resource in ("GPU", "CPU"):
        most_on_a_node = max(node.resources.get(resource, 0) for node in suitable)
        if most_on_a_node < role.bundle.get(resource, 0):
            return f"the most {resource}s on {any_node} is {most_on_a_node:g}"

    total_cpus = sum(any_role.bundle["CPU"] * any_role.count for any_role in resources)
    cause = (
        f"all roles together need {total_gpus(resources):g} GPUs and {total_cpus:g} CPUs, "
        f"and the cluster has at most {inventory.most('GPU'):g} GPUs and {inventory.most('CPU'):g} CPUs"
    )
    if role.is_selective:
        cause += ", not all on nodes that suit this role"
    return cause
