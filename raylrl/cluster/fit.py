"""Whether claims fit on nodes, process by process. A sum would miss that an engine needs its GPUs on one node."""

import re
from collections.abc import Sequence

from raylrl.cluster.claims import Claim, total_gpus
from raylrl.cluster.nodes import Inventory, Node

SLACK = 1e-6
SELECTOR = re.compile(r"(?P<negated>!?)(?:in\((?P<choices>.*)\)|(?P<one>.*))")


def hardest_first(claims: Sequence[Claim], inventory: Inventory) -> list[Claim]:
    """By the number of nodes that suit a role, and then by the GPUs that it needs side by side."""
    return sorted(claims, key=lambda it: (sum(suits(node, it) for node in inventory.nodes), -it.gpus, not it.learner))


def shortfall(claims: Sequence[Claim], inventory: Inventory) -> str | None:
    """The first role that finds no room, and why. None if all do."""
    rooms = [_Room(node) for node in inventory.nodes]
    may_start = inventory.may_start
    for claim in hardest_first(claims, inventory):
        suitable = [room for room in rooms if suits(room.node, claim)]
        for placed in range(claim.count):
            holding = [it for it in suitable if (it.is_up or may_start > 0) and it.holds(claim)]
            room = min(holding, key=_Room.preference, default=None)
            if room is None:
                cause = _cause(claim, claims, [it.node for it in suitable], inventory)
                return f"{claim} has room for {placed} of its {claim.count} processes: {cause}. See {claim.setting}"
            may_start -= not room.is_up
            room.take(claim)
    return None


class _Room:
    """What is left of a node. A share of a GPU must lie within one GPU."""

    def __init__(self, node: Node) -> None:
        self.node, self.cpus = node, node.resources.get("CPU", 0)
        self.is_up = node.id is not None
        whole, part = divmod(node.resources.get("GPU", 0), 1)
        self.gpus = [part, *[1.0] * int(whole)]

    def preference(self) -> tuple[bool, float, float]:
        """Lowest for the fullest node that is up, and else for the largest."""
        return (False, sum(self.gpus), self.cpus) if self.is_up else (True, -sum(self.gpus), -self.cpus)

    def holds(self, claim: Claim) -> bool:
        return self.cpus + SLACK >= claim.resources["CPU"] and len(self._gpus_for(claim)) >= claim.gpus

    def take(self, claim: Claim) -> None:
        self.is_up = True
        self.cpus -= claim.resources["CPU"]
        for index in self._gpus_for(claim)[: max(int(claim.gpus), 1)]:
            self.gpus[index] -= min(claim.gpus, 1)

    def _gpus_for(self, claim: Claim) -> list[int]:
        return [index for index, free in enumerate(self.gpus) if free + SLACK >= min(claim.gpus, 1)]


def suits(node: Node, claim: Claim) -> bool:
    """The autoscaler starts a node only for what its type declares, so that is all that counts."""
    has_kinds = claim.resources.keys() - {"GPU"} <= {name for name, amount in node.resources.items() if amount}
    return has_kinds and all(_matches(node.labels.get(name), selector) for name, selector in claim.labels.items())


def _matches(value: str | None, selector: str) -> bool:
    """Ray's label selectors: "a", "!a", "in(a,b)" and "!in(a,b)"."""
    parts = SELECTOR.fullmatch(selector)
    assert parts is not None
    choices = [parts["one"]] if parts["choices"] is None else [it.strip() for it in parts["choices"].split(",")]
    return (value in choices) != bool(parts["negated"])


def _cause(claim: Claim, claims: Sequence[Claim], suitable: list[Node], inventory: Inventory) -> str:
    if not suitable:
        return (
            "no node has that accelerator or those labels, and no node type declares them"
            if claim.is_choosy
            else "no node has a CPU to spare"
        )
    for name in ("GPU", "CPU"):
        if (most := max(node.resources.get(name, 0) for node in suitable)) < claim.resources.get(name, 0):
            return f"the most {name}s on any {'such ' * claim.is_choosy}node is {most:g}"
    needs = f"{total_gpus(claims):g} GPUs and {sum(it.resources['CPU'] * it.count for it in claims):g} CPUs"
    has = " and ".join(f"{inventory.most(name):g} {name}s" for name in ("GPU", "CPU"))
    such = ", not all on nodes that suit this role" if claim.is_choosy else ""
    return f"all roles together need {needs}, and the cluster has at most {has}{such}"
