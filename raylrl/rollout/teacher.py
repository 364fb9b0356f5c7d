"""On-policy distillation: a frozen *teacher* model gives its log-probs for each reply that a trained model sampled.

The driver later turns the gap between the teacher's log-probs and the sampler's into an advantage for each token.

An "episode" is all that the task produced for one row. A reply's `reward` is what is logged, and its `credit`, if
set, is trained on in place of the reward. A reply may be a conversation of several `turns`. Its `dropped` says why it
is not trained on, its `failure` why it could not be scored, and its `judge_failure` why the judge gave no verdict.
"""

from statistics import fmean

from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.settings import TEACHER_MODEL
from raylrl.errors import ModelFailure
from raylrl.records import Episode, Reply
from raylrl.rollout.context import EpisodeContext


async def add_teacher_logprobs(episode: Episode, ctx: EpisodeContext) -> Episode:
    """Gives each turn its `teacher_logprobs`, and each reply the metric `teacher_kl`. Returns the same episode."""
    # A task may move a reply to another prompt than it was sampled for. Such a reply has no log-probs from the sampler
    # to compare with, and is left out.
    replies = [reply for reply in episode.replies if reply.model in ctx.job.task.policies and reply.logprobs]
    await gather_or_cancel(_score_with_teacher(reply, ctx) for reply in replies)

    task_gave_no_rewards = all(reply.reward is None for reply in replies)
    if task_gave_no_rewards:
        for reply in replies:
            if reply.dropped or reply.failure or reply.judge_failure:
                continue
            # The reward is only logged. With a credit of zero, the tokens' own advantages do all the teaching.
            reply.reward = -reply.metrics["teacher_kl"]
            reply.credit = 0.0
    return episode


async def _score_with_teacher(reply: Reply, ctx: EpisodeContext) -> None:
    """Adds the teacher's log-probs to each turn of the reply. If that fails, the reply is not trained on."""
    try:
        teacher_logprobs = await ctx.model(TEACHER_MODEL).logprobs(reply)
    except ModelFailure as error:
        if not reply.dropped:
            reply.dropped = f"the teacher could not read it: {error}"
        return

    gaps = []
    turn_start = 0
    for turn in reply.turns:
        turn_end = turn_start + len(turn.token_ids)
        turn.teacher_logprobs = teacher_logprobs[turn_start:turn_end]
        turn_start = turn_end
        for sampler_logprob, teacher_logprob in zip(turn.logprobs, turn.teacher_logprobs, strict=True):
            gaps.append(sampler_logprob - teacher_logprob)
    reply.metrics["teacher_kl"] = fmean(gaps)
