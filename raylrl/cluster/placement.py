"""Whether a job's roles fit on the nodes, process by process, and the wait for nodes if they do not yet.

Ray can only be asked to place something, and then waits for ever if it cannot. It cannot say whether a job would fit
on nodes that are not up, or on declared hardware, nor which role would be left over. So the packing is simulated here.
"""

import asyncio
import re
import time
from collections.abc import Sequence

from raylrl.cluster.nodes import Inventory, Node, free_room, live_nodes
from raylrl.cluster.resources import Resources, total_gpus
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RunError, UsageError

POLL_S = 0.5
FIRST_WORD_S, LATER_WORDS_S = 2, 60
SLACK = 1e-6
SELECTOR = re.compile(r"(?P<negated>!?)(?:in\((?P<choices>.*)\)|(?P<one>.*))")


def check_fit(resources: Sequence[Resources], inventory: Inventory, settings: Settings) -> bool:
    """Returns whether they are known to fit. Raises if they are known not to."""
    lack = shortfall(resources, inventory) or shortfall([it.alternative or it for it in resources], inventory)
    if lack and inventory.is_whole and not settings.cluster.wait_for_nodes:
        raise UsageError(
            f"{lack}, or choose a smaller profile. If further nodes are yet to join, set cluster.wait_for_nodes=true."
        )
    return not lack


async def wait_for_room(resources: Sequence[Resources], timeout_s: float) -> None:
    """Asks for all of it as one placement group, so that the autoscaler starts every node at once, and then lets go."""
    import ray

    if not (lack := shortfall(resources, free_room())):
        return
    each = [role for role in resources for _ in range(role.count)]
    group = ray.util.placement_group([it.bundle for it in each], bundle_label_selector=[it.labels for it in each])
    started, next_word_s = time.monotonic(), FIRST_WORD_S
    try:
        while lack and ray.util.placement_group_table(group)["state"] != "CREATED":
            waited_s, waiting = time.monotonic() - started, lack.partition(" processes:")[0]
            if waited_s > timeout_s:
                raise RunError(
                    f"After {timeout_s:g} s, {waiting} processes. `ray status` shows what the autoscaler is doing, and "
                    "what other jobs hold. To wait longer, raise timeouts.start_s."
                )
            if waited_s > next_word_s:
                say(f"Waiting for nodes: {waiting} processes, on {len(live_nodes())} nodes so far.")
                next_word_s += LATER_WORDS_S
            await asyncio.sleep(POLL_S)
            lack = shortfall(resources, free_room())
    finally:
        ray.util.remove_placement_group(group)


def hardest_first(resources: Sequence[Resources], inventory: Inventory) -> list[Resources]:
    """By the number of nodes that suit a role, and then by the GPUs that it needs side by side."""
    return sorted(
        resources, key=lambda it: (sum(suits(node, it) for node in inventory.nodes), -it.gpus, not it.learner)
    )


def shortfall(resources: Sequence[Resources], inventory: Inventory) -> str | None:
    """The first role that finds no room, and why. None if all do."""
    rooms = [_FreeResources(node) for node in inventory.nodes]
    may_start = inventory.may_start
    for role in hardest_first(resources, inventory):
        suitable = [room for room in rooms if suits(room.node, role)]
        for placed in range(role.count):
            holding = [it for it in suitable if (it.is_up or may_start > 0) and it.holds(role)]
            room = min(holding, key=_FreeResources.preference, default=None)
            if room is None:
                cause = _cause(role, resources, [it.node for it in suitable], inventory)
                return f"{role} has room for {placed} of its {role.count} processes: {cause}. See {role.setting}"
            may_start -= not room.is_up
            room.take(role)
    return None


class _FreeResources:
    """What is left of a node. A share of a GPU must lie within one GPU."""

    def __init__(self, node: Node) -> None:
        self.node, self.cpus = node, node.resources.get("CPU", 0)
        self.is_up = node.id is not None
        whole, part = divmod(node.resources.get("GPU", 0), 1)
        self.gpus = [part, *[1.0] * int(whole)]

    def preference(self) -> tuple[bool, float, float]:
        """Lowest for the fullest node that is up, and else for the largest."""
        return (False, sum(self.gpus), self.cpus) if self.is_up else (True, -sum(self.gpus), -self.cpus)

    def holds(self, role: Resources) -> bool:
        return self.cpus + SLACK >= role.bundle["CPU"] and len(self._gpus_for(role)) >= role.gpus

    def take(self, role: Resources) -> None:
        self.is_up = True
        self.cpus -= role.bundle["CPU"]
        for index in self._gpus_for(role)[: max(int(role.gpus), 1)]:
            self.gpus[index] -= min(role.gpus, 1)

    def _gpus_for(self, role: Resources) -> list[int]:
        return [index for index, free in enumerate(self.gpus) if free + SLACK >= min(role.gpus, 1)]


def suits(node: Node, role: Resources) -> bool:
    """The autoscaler starts a node only for what its type declares, so that is all that counts."""
    has_kinds = role.bundle.keys() - {"GPU"} <= {name for name, amount in node.resources.items() if amount}
    return has_kinds and all(_matches(node.labels.get(name), selector) for name, selector in role.labels.items())


def _matches(value: str | None, selector: str) -> bool:
    """Ray's label selectors: "a", "!a", "in(a,b)" and "!in(a,b)"."""
    parts = SELECTOR.fullmatch(selector)
    assert parts is not None
    choices = [parts["one"]] if parts["choices"] is None else [it.strip() for it in parts["choices"].split(",")]
    return (value in choices) != bool(parts["negated"])


def _cause(role: Resources, resources: Sequence[Resources], suitable: list[Node], inventory: Inventory) -> str:
    if not suitable:
        return (
            "no node has that accelerator or those labels, and no node type declares them"
            if role.is_selective
            else "no node has a CPU to spare"
        )
    for name in ("GPU", "CPU"):
        if (most := max(node.resources.get(name, 0) for node in suitable)) < role.bundle.get(name, 0):
            return f"the most {name}s on any {'such ' * role.is_selective}node is {most:g}"
    needs = f"{total_gpus(resources):g} GPUs and {sum(it.bundle['CPU'] * it.count for it in resources):g} CPUs"
    has = " and ".join(f"{inventory.most(name):g} {name}s" for name in ("GPU", "CPU"))
    such = ", not all on nodes that suit this role" if role.is_selective else ""
    return f"all roles together need {needs}, and the cluster has at most {has}{such}"
