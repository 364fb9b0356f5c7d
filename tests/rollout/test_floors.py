"""A failed reply's reward comes from its own source, as another's rewards are on another scale."""

import asyncio
from types import SimpleNamespace

from raylrl import Episode, Reply
from raylrl.records import training_reward
from raylrl.report.progress import Progress
from raylrl.rollout.failures import rank_failed_replies_last, score_cut_short_groups
from raylrl.training.evaluation import evaluate
from tests.support.local import PLAIN_TASK, job_of


def episodes_of(*outcomes):
    """Each outcome is a source, and its one reply's reward or failure."""
    episodes = []
    for number, (source, outcome) in enumerate(outcomes):
        fields = {"failure": outcome} if isinstance(outcome, str) else {"reward": outcome}
        episodes.append(Episode(str(number), "", {}, [Reply("policy", "", "stop", **fields)], source=source))
    return episodes


async def test_a_failure_in_one_evaluation_set_takes_no_floor_from_another():
    episodes = episodes_of(
        ("data.eval.a", 1), ("data.eval.a", "timeout"), ("data.eval.b", -100), ("data.eval.b", "timeout")
    )
    rollouts = SimpleNamespace(evaluate=lambda episode, name: asyncio.sleep(0, episode))
    metrics, _ = await evaluate(job_of(task=PLAIN_TASK), rollouts, episodes, Progress())
    assert (metrics["eval/a/reward"], metrics["eval/b/reward"]) == (0.5, -100)


def test_a_failure_in_training_takes_its_own_sources_worst_reward_and_never_gains():
    episodes = episodes_of(("a", 2), ("a", 3), ("b", -100), ("b", -99), ("a", "refused"), ("c", "refused"))
    rank_failed_replies_last(episodes)
    failed = [episode.replies[0] for episode in episodes[-2:]]
    assert [(reply.reward, training_reward(reply)) for reply in failed] == [(2, 2), (0, -100)]


def test_a_group_that_a_timeout_cut_short_takes_its_own_sources_worst_reward():
    *scored, cut_short = episodes_of(("a", 2), ("b", -100), ("a", "timeout"))
    cut_short.abort_reason = "too slow"
    cut_short.replies.append(Reply("policy", "", "stop", dropped="too slow"))
    score_cut_short_groups([*scored, cut_short])
    rank_failed_replies_last([*scored, cut_short])
    assert [(reply.reward, training_reward(reply)) for reply in cut_short.replies] == [(2, 1), (2, 2)]
