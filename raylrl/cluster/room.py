"""Room for a job's roles: refused if it can never be had, and else waited for."""

import asyncio
import time
from collections.abc import Callable, Sequence

from raylrl.cluster.claims import Claim
from raylrl.cluster.fit import shortfall
from raylrl.cluster.nodes import Inventory, free_room, live_nodes
from raylrl.config.settings import Settings
from raylrl.errors import RunError, UsageError

POLL_S = 0.5
FIRST_WORD_S, LATER_WORDS_S = 2, 60


def check_fit(claims: Sequence[Claim], inventory: Inventory, settings: Settings) -> bool:
    """Returns whether they are known to fit. Raises if they are known not to."""
    lack = shortfall(claims, inventory) or shortfall([it.alternative or it for it in claims], inventory)
    if lack and inventory.is_whole and not settings.cluster.wait_for_nodes:
        raise UsageError(
            f"{lack}, or choose a smaller profile. If further nodes are yet to join, set cluster.wait_for_nodes=true."
        )
    return not lack


async def wait_for_room(claims: Sequence[Claim], timeout_s: float, say: Callable[[str], None]) -> None:
    """Asks for all of it as one placement group, so that the autoscaler starts every node at once, and then lets go."""
    import ray

    if not (lack := shortfall(claims, free_room())):
        return
    each = [claim for claim in claims for _ in range(claim.count)]
    group = ray.util.placement_group([it.resources for it in each], bundle_label_selector=[it.labels for it in each])
    started, next_word_s = time.monotonic(), FIRST_WORD_S
    try:
        while lack and ray.util.placement_group_table(group)["state"] != "CREATED":
            waited_s, role = time.monotonic() - started, lack.partition(" processes:")[0]
            if waited_s > timeout_s:
                raise RunError(
                    f"After {timeout_s:g} s, {role} processes. `ray status` shows what the autoscaler is doing, and "
                    "what other jobs hold. To wait longer, raise timeouts.start_s."
                )
            if waited_s > next_word_s:
                say(f"Waiting for nodes: {role} processes, on {len(live_nodes())} nodes so far.")
                next_word_s += LATER_WORDS_S
            await asyncio.sleep(POLL_S)
            lack = shortfall(claims, free_room())
    finally:
        ray.util.remove_placement_group(group)
