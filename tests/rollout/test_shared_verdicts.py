"""Which calls to a judge are shared, and which stay draws of their own."""

import asyncio
import shutil
from pathlib import Path

import pytest

from raylrl import Episode, Rubric
from raylrl.config.settings import Settings
from raylrl.errors import ModelFailure
from raylrl.records import Completion, TokenSequence
from raylrl.rollout.outage import OutageWatch
from tests.support.judge import Answer
from tests.support.local import context_of, replies_of, said

RUBRIC = Rubric("Judge.", {"score": (0, 9)})


class HostedJudge:
    """It stands for the pools. By default, its score is the number of the request."""

    def __init__(self, chat):
        self.script = lambda number: f'{{"score": {number}}}'
        self.requests = []
        self.cancelled = 0
        self.is_free = asyncio.Event()
        self._chat = chat
        self.is_free.set()

    async def call(self, pool, method, arguments, **routing):
        request = arguments[0]
        self.requests.append(request)
        number = len(self.requests)
        try:
            await asyncio.sleep(0)
            await self.is_free.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return [Completion("stop", TokenSequence(self._chat.encode_reply(self.script(number))))] * request.n

    def count_judge_tokens(self, tokens):
        pass


@pytest.fixture
def ctx(llama):
    ctx = context_of(f"models.judge.path={llama}", "models.judge.sampling.max_tokens=50")
    ctx.pools = HostedJudge(ctx.job.chat("judge"))
    return ctx


async def scores(ctx, replies):
    verdicts = await asyncio.gather(*(ctx.grade(reply, RUBRIC) for reply in replies))
    return [verdict["score"] for verdict in verdicts]


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_equal_replies_share_a_verdict_at_once_or_later_and_a_second_opinion_is_a_new_draw(ctx):
    replies = replies_of("a", "b", "a")
    assert await scores(ctx, replies) == [1, 2, 1] and await scores(ctx, replies_of("b")) == [2]
    assert await scores(ctx, replies) == [3, 4, 3]
    assert (ctx.usage["judge"].calls, ctx.usage["judge"].reused_answers) == (4, 3)
    assert len({request.seed for request in ctx.pools.requests}) == 4


async def test_a_prompt_of_ones_own_is_shared_only_by_equal_replies(ctx):
    ctx.pools.script = str
    a, b, equal = replies_of("a", "b", "a")
    verdicts = await asyncio.gather(*(ctx.judge(reply, said("Vote.")) for reply in (a, a, b, equal, equal, equal)))
    assert verdicts == ["1", "2", "3", "1", "2", "4"]
    assert await ctx.judge(*replies_of("a"), said("Vote."), pattern="[0-9]") == "5"


async def test_equal_pairs_share_their_votes_and_a_pair_that_is_compared_again_gets_new_ones(ctx):
    ctx.pools.script = lambda number: r"\boxed{A}"
    replies = replies_of(*"abab")
    await ctx.compare(replies, "Long.")
    assert [request.n for request in ctx.pools.requests] == [3, 3]
    failed = replies_of("c")
    failed[0].judge_failure = "on fire"
    assert OutageWatch(Settings()).record_step([Episode("", "", {}, replies + failed)]) is None
    await ctx.compare([replies[1], replies[0]], "Long.")
    assert len({request.seed for request in ctx.pools.requests}) == 4


async def test_equal_replies_ask_again_together(ctx):
    ctx.pools.script = lambda number: '{"score": 7}' if number == 3 else "garbage"
    assert await scores(ctx, replies_of(*"aaa")) == [7, 7, 7] and len(ctx.pools.requests) == 3


async def test_a_deterministic_runs_verdicts_do_not_depend_on_which_equal_reply_asks_first(llama):
    words = f"models.judge.path={llama}", "models.judge.sampling.max_tokens=40", "deterministic=true"
    at_once, in_turn = replies_of(*"aba"), replies_of(*"aba")
    await scores(context_of(*words), at_once)
    ctx = context_of(*words)
    for reply in reversed(in_turn):
        await ctx.grade(reply, RUBRIC)
    assert [reply.verdict for reply in at_once] == [reply.verdict for reply in in_turn]
    assert at_once[0].verdict != at_once[1].verdict


def fail(number):
    raise ModelFailure("on fire", "server")


@pytest.mark.parametrize("script", [fail, lambda number: "garbage"])
async def test_a_shared_failure_is_an_outage_and_is_not_kept(ctx, script):
    ctx.pools.script = script
    replies = replies_of(*"aaaaa")
    await scores(ctx, replies)
    assert all(reply.judge_failure and not reply.metrics for reply in replies)
    assert OutageWatch(Settings()).record_step([Episode("", "", {}, replies, usage=ctx.usage)])
    ctx.pools.script = lambda number: '{"score": 7}'
    assert await scores(ctx, replies_of("a")) == [7]


async def test_a_call_outlasts_the_caller_that_made_it_and_still_counts_as_new(ctx):
    ctx.pools.is_free.clear()
    first, second = (asyncio.create_task(ctx.grade(reply, RUBRIC)) for reply in replies_of("a", "a"))
    await settle()
    first.cancel()
    await settle()
    ctx.pools.is_free.set()
    assert await second == {"score": 1}
    assert (ctx.usage["judge"].calls, ctx.usage["judge"].reused_answers) == (1, 0)


async def test_a_hosted_call_stops_with_its_last_caller(ctx):
    ctx.pools.is_free.clear()
    callers = asyncio.create_task(scores(ctx, replies_of("a", "a")))
    await settle()
    callers.cancel()
    await settle()
    ctx.pools.is_free.set()
    assert ctx.pools.cancelled == 1 and await scores(ctx, replies_of("a")) == [2]


async def test_a_remote_call_is_not_bought_again_after_its_caller_is_cancelled(judge, tmp_path):
    judge.script = lambda request: Answer('{"score": 7}', delay_s=0.1)
    ctx = context_of(f"models.judge.url={judge.url}", f"verdicts={tmp_path}")
    caller = asyncio.create_task(scores(ctx, replies_of("a")))
    while not judge.requests:
        await asyncio.sleep(0.005)
    caller.cancel()
    await settle()
    assert await scores(ctx, replies_of("a")) == [7] and len(judge.requests) == 1


async def test_the_first_releases_verdicts_are_found(judge, tmp_path):
    """format-1-verdicts.jsonl is what that release stored for these calls. Never write it anew."""
    shutil.copy(Path(__file__).with_name("format-1-verdicts.jsonl"), tmp_path / "judge.jsonl")
    ctx = context_of(f"models.judge.url={judge.url}", f"verdicts={tmp_path}")
    a, b = replies_of("a", "b")
    assert [await ctx.grade(reply, RUBRIC, reference="r") for reply in (a, a)] == [{"score": 1}, {"score": 2}]
    assert [await ctx.judge(reply, said("Vote.")) for reply in (a, b, a)] == ["3", "4", "5"]
    assert await ctx.compare([a, b], "Long.") == [-0.5, 0.5] and not judge.requests
