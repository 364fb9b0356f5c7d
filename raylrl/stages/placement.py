"""Gets a job's roles their nodes, the hardest to place first."""

from collections.abc import Sequence

from raylrl.cluster.claims import Claim
from raylrl.cluster.fit import hardest_first
from raylrl.cluster.nodes import Inventory, live_nodes
from raylrl.cluster.room import wait_for_room
from raylrl.console import say
from raylrl.job import Job
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.policy import Policy


async def place(job: Job, claims: Sequence[Claim], rollouts: Rollouts, policies: Sequence[Policy] = ()) -> None:
    """Left to race, a role that could go anywhere would take the only node that suits another."""
    running = await rollouts.shrink_to_least()  # Preparation may have started some, before there was a learner.
    if any(claim.is_choosy and claim.pool not in running for claim in claims):
        for name in [it.pool for it in claims if it.pool and it.pool in running and not it.is_choosy]:
            await rollouts.stop(name)
            running.remove(name)
    waiting = [claim for claim in claims if claim.learner or (claim.pool and claim.pool not in running)]
    await wait_for_room(waiting, job.settings.timeouts.start_s, say)
    if sum("CPU" in node.resources for node in live_nodes()) < 2:
        return
    learners = {policy.name: policy.learner for policy in policies}
    for claim in hardest_first([it for it in waiting if it.goes_early], Inventory(live_nodes())):
        if claim.pool:
            await rollouts.place(claim.pool)
        elif claim.learner in learners:
            await learners[claim.learner].place()
