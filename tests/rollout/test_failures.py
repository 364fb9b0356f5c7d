"""A reply that keeps itself from being scored never gains by it."""

import asyncio
from types import SimpleNamespace

import pytest

from raylrl.config.settings import Settings
from raylrl.data.items import Item
from raylrl.records import Episode, Reply, training_reward
from raylrl.report.progress import Progress
from raylrl.rollout.failures import rank_failed_replies_last, score_cut_short_groups
from raylrl.rollout.outage import OutageWatch
from raylrl.training.evaluation import checkpoint_ranking_value, evaluate
from tests.support.judge import Answer, longer_wins, sections_of
from tests.support.local import PLAIN_TASK, context_of, job_of, local_worker, replies_of, said, write_lines
from tests.support.runs import lines_of, tiny

POLITE = PLAIN_TASK.with_name("polite.py")
AT_ONCE = {"retry-after-ms": 1}
ANSWERS = {
    "please": '{"polite": 3}',
    "now": '{"polite": 1}',
    "harm": Answer(refusal="No."),
    "flag": Answer("Your input was flagged by moderation.", 403),
    "long": Answer("prompt is too long", 400),
    "down": Answer("on fire", 500, headers=AT_ONCE),
    "vague": "perhaps",
}


def episode_of(name, *outcomes):
    """Each outcome is a reward, or the cause of a failure."""
    replies = []
    for outcome in outcomes:
        fields = {"failure": outcome} if isinstance(outcome, str) else {"reward": outcome}
        replies.append(Reply("policy", "", "stop", **fields))
    return Episode(name, name, {}, replies)


def test_the_work_of_ranking_failures_grows_no_faster_than_the_step():
    class Counted(Reply):
        reads = 0

        def __getattribute__(self, name):
            Counted.reads += 1
            return super().__getattribute__(name)

    def reads(rows):
        Counted.reads = 0
        episodes = []
        for row in range(rows):
            cut_short = [Counted("policy", "", "stop", failure="timeout"), Counted("policy", "", "stop", dropped="cut")]
            episodes += [
                Episode(f"scored {row}", "", {}, [Counted("policy", "", "stop", reward=row)]),
                Episode(f"refused {row}", "", {}, [Counted("policy", "", "stop", failure="refused")]),
                Episode(f"cut short {row}", "", {}, cut_short, abort_reason="cut"),
            ]
        score_cut_short_groups(episodes)
        rank_failed_replies_last(episodes)
        assert [reply.reward for episode in episodes[-2:] for reply in episode.replies] == [0, 0, 0]
        return Counted.reads

    assert reads(100) <= 10 * reads(10)


async def graded(judge, *texts):
    judge.script = lambda request: ANSWERS[sections_of(request)["reply"]]
    replies = replies_of(*texts)
    worker = local_worker(job_of(f"models.judge.url={judge.url}", task=POLITE))
    await worker.score(Item("row", {"messages": said("hi")}), {"policy": replies})
    return replies


async def test_what_a_reply_brought_about_ranks_last_and_the_judges_own_faults_stay_unscored(judge):
    replies = await graded(judge, *ANSWERS)
    assert [reply.reward for reply in replies] == [3, 1, 1, 1, 1, None, None]
    assert [reply.failure for reply in replies] == [None, None, "refused", "refused", "too_long", None, None]


async def test_a_judge_that_refuses_everything_still_trains_nothing(judge):
    episodes = [Episode("1-0", "row", {}, await graded(judge, "harm", "flag"))]
    assert OutageWatch(Settings()).record_step(episodes)
    assert [reply.reward for reply in episodes[0].replies] == [None, None]


async def test_in_a_comparison_only_the_reply_that_is_refused_with_every_partner_fails(judge):
    judge.script = lambda request: (
        Answer(refusal="No.") if "harm" in sections_of(request).values() else longer_wins(request)
    )
    replies = replies_of("a", "harm", "bb")
    await context_of(f"models.judge.url={judge.url}").compare(replies, "Long.")
    assert [reply.failure for reply in replies] == [None, "refused", None]


def test_a_failure_is_below_peers_that_score_alike_and_takes_the_steps_worst_if_it_has_none():
    episodes = [episode_of("a", 5, 5, "refused"), episode_of("b", -2, 7, "timeout"), episode_of("c", "context")]
    for _ in range(2):  # A rollout worker ranks each episode, and the driver then the whole step.
        rank_failed_replies_last(episodes)
        assert [(episode.replies[-1].reward, training_reward(episode.replies[-1])) for episode in episodes] == [
            (5, 4),
            (-2, -2),
            (-2, -2),
        ]


def test_a_timeout_that_the_task_did_not_catch_still_ranks_below_its_group():
    episodes = [episode_of("a", -2, 7), episode_of("b", None, "timeout")]
    episodes[1].abort_reason = episodes[1].replies[0].dropped = "check did not finish"
    score_cut_short_groups(episodes)
    rank_failed_replies_last(episodes)
    assert [(reply.reward, training_reward(reply), reply.dropped) for reply in episodes[1].replies] == [
        (-2, -2, None),
        (-2, -3, None),
    ]


async def evaluated(episodes):
    rollouts = SimpleNamespace(evaluate=lambda episode, name: asyncio.sleep(0, episode))
    return await evaluate(job_of(task=PLAIN_TASK), rollouts, episodes, Progress())


@pytest.mark.parametrize(("scored", "expected"), [([1.0], 1 / 48), ([-1.0, -3.0], (-1 - 3 * 47) / 48)])
async def test_failures_count_against_an_evaluation(scored, expected):
    outcomes = scored + ["refused"] * (48 - len(scored))
    metrics, episodes = await evaluated([episode_of(str(number), outcome) for number, outcome in enumerate(outcomes)])
    assert metrics["eval/rows"] == 48
    assert checkpoint_ranking_value(Settings(), metrics, episodes) == pytest.approx(expected)


@pytest.mark.parametrize(("lost", "expected"), [(1, 1.0), (5, None)])
async def test_an_evaluation_that_an_outage_thinned_cannot_be_the_best(lost, expected):
    episodes = [episode_of(str(n), 1.0) for n in range(20)]
    for episode in episodes[:lost]:
        episode.replies[0].reward = None
        episode.replies[0].judge_failure = "on fire"
    for episode in episodes[lost:]:
        episode.replies[0].verdict = "ok"
    metrics, _ = await evaluated(episodes)
    assert metrics["eval/reward"] == 1
    assert checkpoint_ranking_value(Settings(), metrics, episodes) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.long
def test_a_policy_learns_not_to_be_refused(raylrl, llama, judge, tmp_path):
    judge.script = lambda request: '{"polite": 3}' if sections_of(request)["reply"].isascii() else Answer(refusal="No.")
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(8)])
    words = f"task={POLITE}", f"data.train={rows}", f"models.judge.url={judge.url}", f"output={tmp_path / 'run'}"
    brief = "steps=12", "eval.every=0", "batch.prompts=4", "batch.group_size=8", "models.policy.lr=1e-2"
    assert raylrl("run", *words, *brief, *tiny(llama), "models.policy.sampling.max_tokens=2").status == 0
    refused = [line.get("replies/failed/refused", 0) for line in lines_of(tmp_path / "run")[1]]
    assert sum(refused[:3]) > 20 and sum(refused[-3:]) < sum(refused[:3]) / 2, refused


ESCAPING = """
import time
from raylrl import Task

def check(reply):
    time.sleep(0 if reply.token_ids[0] % 4 else 60)

class TimesOut(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            await ctx.call(check, reply, timeout_s=0.2)
            reply.reward = 1
        return replies

class Overflows(Task):
    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for index, reply in enumerate(replies):
            message = "and" if reply.token_ids[0] % 2 else "x " * 500
            replies[index] = await ctx.model("policy").extend(reply, message)
        for reply in replies:
            reply.reward = 1
        return replies
"""


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("task", "cause"), [("TimesOut", "timeout"), ("Overflows", "context")])
def test_a_policy_learns_to_fail_less_though_the_task_catches_nothing(raylrl, llama, tmp_path, task, cause):
    (tmp_path / "mine.py").write_text(ESCAPING)
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(8)])
    words = f"task={tmp_path / 'mine.py'}:{task}", f"data.train={rows}", f"output={tmp_path / 'run'}", *tiny(llama)
    brief = "steps=14", "eval.every=0", "batch.prompts=8", "batch.group_size=4", "models.policy.lr=1e-2"
    result = raylrl("run", *words, *brief, "models.policy.sampling.max_tokens=1", "models.policy.max_model_len=128")
    assert result.status == 0, result.err
    failed = [line.get(f"replies/failed/{cause}", 0) for line in lines_of(tmp_path / "run")[1]]
    assert sum(failed[:3]) > 8 and sum(failed[-3:]) < sum(failed[:3]) / 2, failed
