"""Gets a job's roles their nodes, the hardest to place first."""

from collections.abc import Sequence

from raylrl.cluster.claims import Claim
from raylrl.cluster.nodes import live_nodes
from raylrl.cluster.room import wait_for_room
from raylrl.job import Job
from raylrl.report.progress import say
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.policy import Policy


async def place(job: Job, claims: Sequence[Claim], rollouts: Rollouts, policies: Sequence[Policy] = ()) -> None:
    """Left to race, a role that could go anywhere would take the only node that suits another."""
    running = await rollouts.running()
    waiting = [claim for claim in claims if claim.learner or (claim.pool and claim.pool not in running)]
    await wait_for_room(waiting, job.settings.timeouts.start_s, say)
    if sum("CPU" in node.resources for node in live_nodes()) < 2:
        return
    learners = {policy.name: policy.learner for policy in policies}
    for claim in sorted((it for it in waiting if it.goes_early), key=lambda it: it.rank):
        if claim.pool:
            await rollouts.place(claim.pool)
        elif claim.learner in learners:
            await learners[claim.learner].place()
