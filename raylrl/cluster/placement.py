"""Works out whether a run's roles fit on the nodes, process by process, and waits for nodes if they do not yet.

A role is a set of like processes, such as a learner's workers or a model's engines. Its `Resources` give their number,
and the `bundle` of CPUs and GPUs that each needs on one node.

Ray can only be asked to place something, and then waits for ever if it cannot. It cannot say whether a run would fit on
nodes that are not up, or on declared hardware, nor which role would be left over. So the packing is simulated here.

An `Inventory` lists the nodes that are up, which have an `id`, and the nodes that an autoscaler could start, which
have none.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.cluster.nodes import Inventory, Node, live_nodes, unclaimed_inventory
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RunError, UsageError

POLL_S = 0.5
FIRST_NOTICE_S = 2
NOTICE_EVERY_S = 60
ROUNDING_TOLERANCE = 1e-6  # For rounding, as fractions of a GPU or a CPU are added up.
# One of Ray's label selectors: "a", "!a", "in(a,b)" or "!in(a,b)".
LABEL_SELECTOR = re.compile(r"(?P<negated>!?)(?:in\((?P<choices>.*)\)|(?P<single_choice>.*))")


@dataclass(frozen=True)
class _Shortfall:
    """A role that finds no room for some of its processes."""

    role: Resources
    placed_count: int
    cause: str

    @property
    def summary(self) -> str:
        return f"{self.role} has room for {self.placed_count} of its {self.role.process_count} processes"


def check_fit(resources: Sequence[Resources], inventory: Inventory, settings: Settings) -> bool:
    """Returns whether the roles are known to fit. Raises if they cannot fit, and no more nodes will come."""
    lack = describe_shortfall(resources, inventory)
    if not lack:
        # A role may be replaced during the run, and its replacement must fit too. For example, a reward model's
        # learner gives way to the processes that serve that model.
        lack = describe_shortfall([role.later_replacement or role for role in resources], inventory)
    # `lists_all_nodes` is False if an autoscaler could bring nodes of which nothing is known.
    if lack and inventory.lists_all_nodes and not settings.cluster.wait_for_nodes:
        raise UsageError(
            f"{lack}, or choose a smaller profile. If further nodes are yet to join, set cluster.wait_for_nodes=true."
        )
    return not lack


async def wait_for_room(resources: Sequence[Resources], timeout_s: float) -> None:
    """Returns once the cluster has free room for all the roles. None of that room stays reserved.

    During the wait, a temporary placement group asks for all the room, so that the autoscaler starts every node at
    once.
    """
    import ray

    lack = _find_shortfall(resources, unclaimed_inventory())
    if not lack:
        return
    bundles = []
    label_selectors = []
    for role in resources:
        bundles += [role.bundle] * role.process_count
        label_selectors += [role.labels] * role.process_count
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
            lack = _find_shortfall(resources, unclaimed_inventory())
    finally:
        ray.util.remove_placement_group(group)


def in_placement_order(resources: Sequence[Resources], inventory: Inventory) -> list[Resources]:
    """Returns the roles in the order in which to place them.

    The roles that the fewest nodes suit come first. Among equals, a role that needs more GPUs for one process comes
    first. If that is equal too, a learner comes before any other role.
    """

    def ease_of_placing(role: Resources) -> tuple[int, float, bool]:
        suitable_nodes = [node for node in inventory.nodes if node_suits_role(node, role)]
        return len(suitable_nodes), -role.gpus_per_process, not role.learner_name

    return sorted(resources, key=ease_of_placing)


def describe_shortfall(resources: Sequence[Resources], inventory: Inventory) -> str | None:
    """Returns a sentence, with no full stop, on the first role that finds no room and why. None if all find room."""
    lack = _find_shortfall(resources, inventory)
    if lack is None:
        return None
    return f"{lack.summary}: {lack.cause}. See {lack.role.settings_key}"


def _find_shortfall(resources: Sequence[Resources], inventory: Inventory) -> _Shortfall | None:
    """Places every process in a simulation, and returns the first role that is left over."""
    rooms = [_NodeRoom(node) for node in inventory.nodes]
    nodes_left_to_start = inventory.max_to_start
    for role in in_placement_order(resources, inventory):
        suitable_rooms = [room for room in rooms if node_suits_role(room.node, role)]
        for placed_count in range(role.process_count):
            may_start_node = nodes_left_to_start > 0
            candidates = [room for room in suitable_rooms if (room.is_up or may_start_node) and room.has_room_for(role)]
            if not candidates:
                suitable_nodes = [room.node for room in suitable_rooms]
                return _Shortfall(role, placed_count, _why_no_room(role, resources, suitable_nodes, inventory))
            chosen = min(candidates, key=_NodeRoom.sort_key)
            if not chosen.is_up:
                nodes_left_to_start -= 1
            chosen.place(role)
    return None


class _NodeRoom:
    """What is still free on one node, in the simulation."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.is_up = node.id is not None
        self.cpus = node.resources.get("CPU", 0)
        # The free share of each GPU is tracked, as a process's fraction must lie within one GPU.
        whole_gpus, partial_gpu = divmod(node.resources.get("GPU", 0), 1)
        self.gpu_shares = [partial_gpu] + [1.0] * int(whole_gpus)

    def sort_key(self) -> tuple[bool, float, float]:
        """Returns a key by which the best node for the next process sorts first.

        Nodes that are up come first, and the fullest of them leads, so that large gaps are kept for large processes.
        Of the nodes that would have to be started, the largest leads.
        """
        if self.is_up:
            return False, sum(self.gpu_shares), self.cpus
        return True, -sum(self.gpu_shares), -self.cpus

    def has_room_for(self, role: Resources) -> bool:
        """Returns whether there is room for one more process of the role."""
        return (
            self.cpus + ROUNDING_TOLERANCE >= role.bundle["CPU"]
            and len(self._gpus_with_room(role)) >= role.gpus_per_process
        )

    def place(self, role: Resources) -> None:
        """Places one process of the role here, which starts the node if it is not up."""
        self.is_up = True
        self.cpus -= role.bundle["CPU"]
        gpus_needed = max(int(role.gpus_per_process), 1)  # A fraction of a GPU is still taken from one GPU.
        for index in self._gpus_with_room(role)[:gpus_needed]:
            self.gpu_shares[index] -= _share_of_each_gpu(role)

    def _gpus_with_room(self, role: Resources) -> list[int]:
        needed_share = _share_of_each_gpu(role)
        return [
            index for index, free_share in enumerate(self.gpu_shares) if free_share + ROUNDING_TOLERANCE >= needed_share
        ]


def _share_of_each_gpu(role: Resources) -> float:
    """Returns how much a process takes of each GPU that it is on: a fraction of one, or all of one or several."""
    return min(role.gpus_per_process, 1)


def node_suits_role(node: Node, role: Resources) -> bool:
    """Returns whether the node has CPUs, and the role's accelerator type and labels. Amounts are not compared.

    For a node that is not up, only what its type declares counts, as the autoscaler goes by that too.
    """
    needed_kinds = role.bundle.keys() - {"GPU"}  # These are "CPU", and any "accelerator_type:NAME".
    present_kinds = {name for name, amount in node.resources.items() if amount}
    if not needed_kinds <= present_kinds:
        return False
    return all(_matches_selector(node.labels.get(label), selector) for label, selector in role.labels.items())


def _matches_selector(value: str | None, selector: str) -> bool:
    """Returns whether a node's value of a label, which is None if it lacks the label, satisfies the selector."""
    parts = LABEL_SELECTOR.fullmatch(selector)
    assert parts is not None
    if parts["choices"] is None:
        is_chosen = value == parts["single_choice"]
    else:
        is_chosen = value in [choice.strip() for choice in parts["choices"].split(",")]
    return not is_chosen if parts["negated"] else is_chosen


def _why_no_room(role: Resources, resources: Sequence[Resources], suitable: list[Node], inventory: Inventory) -> str:
    """Returns a clause on why `role` found no room on the `suitable` nodes, beside all the roles in `resources`."""
    if not suitable:
        if role.needs_certain_nodes:
            return "no node has that accelerator or those labels, and no node type declares them"
        return "no node has a CPU to spare"

    any_node = "any such node" if role.needs_certain_nodes else "any node"
    for resource in ("GPU", "CPU"):
        most_on_a_node = max(node.resources.get(resource, 0) for node in suitable)
        if most_on_a_node < role.bundle.get(resource, 0):
            return f"the most {resource}s on {any_node} is {most_on_a_node:g}"

    total_cpus = sum(any_role.bundle["CPU"] * any_role.process_count for any_role in resources)
    cause = (
        f"all roles together need {total_gpus(resources):g} GPUs and {total_cpus:g} CPUs, "
        f"and the cluster has at most {inventory.max_total('GPU'):g} GPUs and {inventory.max_total('CPU'):g} CPUs"
    )
    if role.needs_certain_nodes:
        cause += ", not all on nodes that suit this role"
    return cause
