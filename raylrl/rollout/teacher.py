"""On-policy distillation: the teacher reads each reply that a policy has sampled."""

from statistics import fmean

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.settings import TEACHER
from raylrl.errors import ModelFailure
from raylrl.records import Episode, Reply
from raylrl.rollout.context import EpisodeContext


async def with_teacher(episode: Episode, ctx: EpisodeContext) -> Episode:
    """Gives each turn its `teacher_logprobs`, and each reply the metric `teacher_kl`."""
    # A reply that was moved to another prompt has no sampler's log-probs to compare with.
    replies = [it for it in episode.replies if it.model in ctx.job.task.policies and it.logprobs]
    await gather_or_cancel(_read(it, ctx) for it in replies)
    if all(it.reward is None for it in replies):
        # With no reward of the task's, this one is only logged, and the tokens' own advantages do all the teaching.
        for reply in (it for it in replies if not (it.dropped or it.failure or it.judge_failure)):
            reply.reward, reply.credit = -reply.metrics["teacher_kl"], 0.0
    return episode


async def _read(reply: Reply, ctx: EpisodeContext) -> None:
    try:
        theirs = iter(await ctx.model(TEACHER).logprobs(reply))
    except ModelFailure as error:
        reply.dropped = reply.dropped or f"the teacher could not read it: {error}"
        return
    for turn in reply.turns:
        turn.teacher_logprobs = [next(theirs) for _ in turn.token_ids]
    pairs = (pair for it in reply.turns for pair in zip(it.logprobs, it.teacher_logprobs, strict=True))
    reply.metrics["teacher_kl"] = fmean(own - teachers for own, teachers in pairs)
