"""Grading and comparing, against a scripted judge and a hosted one."""

import asyncio
import itertools
import re

import pytest

from raylrl import Episode, Rubric
from raylrl.commands.selftest.tiny import save, tiny_model, tiny_tokenizer
from raylrl.config.settings import Settings
from raylrl.report.metrics import usage_metrics
from raylrl.rollout.outage import OutageWatch
from tests.support.judge import Answer, longer_wins, sections_of
from tests.support.local import context_of, replies_of

RUBRIC = Rubric("Is it polite?", {"polite": (0, 3)})
GOOD = '{"reasoning": "ok", "polite": 2}'


@pytest.fixture
def context(judge):
    return lambda *words: context_of(f"models.judge.url={judge.url}", "models.judge.retries=0", *words)


def metrics_of(ctx):
    metrics = usage_metrics([Episode("", "", {}, [], usage=ctx.usage)])
    return {key.removeprefix("judge/"): value for key, value in metrics.items()}


async def test_a_grade_shows_the_judge_the_prompt_and_the_reply_and_asks_for_the_schema(judge, context):
    judge.script = lambda request: GOOD
    (reply,) = replies_of("please")
    ctx = context()
    assert await ctx.grade(reply, RUBRIC) == reply.metrics == {"polite": 2}
    assert reply.verdict == GOOD
    (request,) = judge.requests
    assert (
        request["messages"][1]["content"] == "<conversation>\nuser: hello\n</conversation>\n\n<reply>\nplease\n</reply>"
    )
    assert request["response_format"]["json_schema"] == {"name": "verdict", "strict": True, "schema": RUBRIC.schema()}
    metrics = metrics_of(ctx)
    assert [metrics[name] for name in ("calls", "prompt_tokens", "completion_tokens", "failures")] == [1, 10, 3, 0]
    assert 0 < metrics["latency_s"] < 5


@pytest.mark.parametrize(
    ("answer", "cause", "calls"),
    [
        (Answer(""), "empty", 3),
        (Answer(None), "empty", 3),
        (Answer(GOOD, finish_reason="length"), "cut_off", 3),
        (Answer(None, finish_reason="length"), "cut_off", 3),
        (Answer('{"polite": NaN}'), "unreadable", 3),
        (Answer('{"polite": 4}'), "unreadable", 3),
        (Answer(None, refusal=GOOD), "refused", 1),
        (Answer(GOOD, finish_reason="content_filter"), "refused", 1),
        (Answer("flagged", 400, code="invalid_prompt"), "refused", 1),
        (Answer("too many tokens", 400, code="context_length_exceeded"), "too_long", 1),
        (Answer("This model's maximum context length is 8 tokens; max_tokens must be less", 400), "too_long", 1),
        (Answer("slow down", 429), "rate_limit", 1),
        (Answer("on fire", 500), "server", 1),
        (Answer("no", 400), "bad_request", 1),
    ],
)
async def test_asking_again_is_bounded_and_failures_are_counted_by_cause(judge, context, answer, cause, calls):
    judge.script = lambda request: answer
    (reply,) = replies_of("please")
    ctx = context()
    assert await ctx.grade(reply, RUBRIC) == {"polite": 0}
    assert reply.judge_failure
    assert not reply.metrics
    assert len(judge.requests) == metrics_of(ctx)["calls"] == metrics_of(ctx)[f"failures/{cause}"] == calls


async def test_a_second_attempt_is_told_to_keep_to_the_form_and_can_succeed(judge, context):
    judge.script = lambda request: GOOD if "could not be used" in str(request) else "Quite polite."
    (reply,) = replies_of("please")
    assert await context().grade(reply, RUBRIC) == {"polite": 2} and not reply.judge_failure


async def test_a_restart_buys_no_verdict_again_even_after_a_torn_write(judge, context, tmp_path):
    answers = iter(["garbage", GOOD, '{"polite": 1}', '{"polite": 0}'])
    judge.script = lambda request: next(answers)

    async def grades(*texts):
        ctx = context(f"verdicts={tmp_path}")
        return [(await ctx.grade(reply, RUBRIC))["polite"] for reply in replies_of(*texts)], metrics_of(ctx)["reused"]

    assert await grades("a", "a") == ([2, 2], 1)
    with (tmp_path / "judge.jsonl").open("a") as stream:
        stream.write('{"format": 1, "key": "cut sh')
    assert await grades("a", "b", "b") == ([2, 1, 1], 2)
    assert await grades("b", "a") == ([1, 2], 2) and len(judge.requests) == 3


async def test_a_verdict_is_not_reused_for_another_judge_or_as_a_second_opinion(judge, context, tmp_path):
    judge.script = lambda request: GOOD
    (reply,) = replies_of("a")
    for change in ("seed=0", "models.judge.path=other", "models.judge.sampling.temperature=0.1"):
        ctx = context(f"verdicts={tmp_path}", change)
        await ctx.grade(reply, RUBRIC)
    await ctx.grade(reply, RUBRIC)
    assert len(judge.requests) == 4


async def test_equal_replies_share_one_call_and_a_reused_verdict_hides_no_outage(judge, context, tmp_path):
    judge.script = lambda request: GOOD
    ctx = context(f"verdicts={tmp_path}")
    await asyncio.gather(*(ctx.grade(reply, RUBRIC) for reply in replies_of("a", "a")))
    assert len(judge.requests) == 1
    judge.script = lambda request: Answer("on fire", 500)
    replies = replies_of("a", "b")
    await asyncio.gather(*(ctx.grade(reply, RUBRIC) for reply in replies))
    assert replies[0].metrics
    assert "on fire" in OutageWatch(Settings()).record_step([Episode("", "", {}, replies)])


async def test_an_always_first_judge_gives_ties(judge, context):
    judge.script = lambda request: r"\boxed{A}"
    ctx = context()
    assert await ctx.compare(replies_of("a", "bb", "ccc"), "Long.") == [0, 0, 0]
    assert [metrics_of(ctx)[name] for name in ("calls", "order_agreement", "first_position_rate")] == [18, 0, 1]


async def test_a_group_is_ranked_by_all_its_pairs_and_the_report_shows_a_judge_that_likes_length(judge, context):
    judge.script = longer_wins
    ctx = context()
    replies = replies_of("bb", "dddd", "a", "ccc")
    scores = await ctx.compare(replies, "Long.", votes=2)
    assert scores == pytest.approx([-1 / 6, 0.5, -0.5, 1 / 6])
    for reply, score in zip(replies, scores, strict=True):
        reply.reward = score
    metrics = [
        metrics_of(ctx)[name] for name in ("order_agreement", "first_position_rate", "length_reward_correlation")
    ]
    assert metrics == pytest.approx([1, 0.5, 1])


async def test_one_order_alone_scores_nothing_and_the_report_shows_that_long_replies_fail(judge, context):
    judge.script = lambda request: (
        Answer("no", 500)
        if "<reply_A>\nlong" in str(request["messages"]).replace("\\n", "\n")
        else longer_wins(request)
    )
    ctx, replies = context(), replies_of("a", "bb", "long enough")
    assert await ctx.compare(replies, "Long.") == [-0.5, 0.5, 0]
    assert [bool(reply.judge_failure) for reply in replies] == [False, False, True]
    assert metrics_of(ctx)["length_failure_correlation"] > 0.9


async def test_a_pair_on_which_all_abstain_is_a_failure_and_no_tie(judge, context):
    judge.script = lambda request: "Both are fine."
    replies = replies_of("a", "b")
    ctx = context()
    await ctx.compare(replies, "Long.")
    assert all("boxed" in reply.judge_failure for reply in replies) and len(judge.requests) == 6
    assert metrics_of(ctx)["abstention_rate"] == 1


async def test_a_judge_that_refuses_one_order_cannot_score_its_bias_in_the_other(judge, context):
    def refuse_when_b_is_first(request):
        refusal = "No." if sections_of(request)["reply_A"] == "b" else ""
        return Answer(r"\boxed{A}", refusal=refusal)

    judge.script = refuse_when_b_is_first
    replies = replies_of("a", "b")
    assert await context().compare(replies, "Long.") == [0, 0]
    assert "refused" in replies[0].judge_failure


async def test_a_hosted_judge_with_random_weights_is_held_to_the_form(llama):
    ctx = context_of(f"models.judge.path={llama}", "models.judge.sampling.max_tokens=50")
    replies = replies_of(*"abc")
    await asyncio.gather(ctx.compare(replies, "Long."), *(ctx.grade(reply, RUBRIC) for reply in replies))
    assert [metrics_of(ctx)[name] for name in ("calls", "failures")] == [21, 0]
    assert metrics_of(ctx)["completion_tokens"] > 21
    (answer,) = await ctx.model("judge").sample("hi", pattern="(yes|no)!", temperature=0)
    assert re.fullmatch("(yes|no)!", answer.text) and answer.finish_reason == "stop"


async def test_vllm_gets_no_long_bound_and_a_verdict_that_is_cut_off_is_asked_for_briefly(judge, context):
    def script(request):
        is_open = "]*" in request["structured_outputs"]["regex"]
        return Answer("<think>and so", finish_reason="length") if is_open and next(rambles) else r"\boxed{A}"

    judge.script = script
    judge.owner = "vllm"
    judge.has_n = True
    rambles = itertools.cycle([True, False, False])
    ctx = context()
    await ctx.compare(replies_of("a", "b"), "Long.")
    patterns = [
        (request.get("n", 1), re.findall(r"\{0,(\d+)\}", request["structured_outputs"]["regex"]))
        for request in judge.requests
    ]
    assert sorted(patterns) == [(1, ["32"]), (1, ["32"]), (3, []), (3, [])]
    assert [metrics_of(ctx)[name] for name in ("failures", "completion_tokens")] == [0, 3 * 8]


async def test_a_hosted_judge_that_never_ends_its_reasoning_still_gives_a_verdict(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 0] = 12  # So that one feature acts as the head's bias.
    model.lm_head.weight.data[tiny_tokenizer().convert_tokens_to_ids("x"), 0] = 10
    ctx = context_of(f"models.judge.path={save(model, tmp_path)}", "models.judge.sampling.max_tokens=100")
    reply = replies_of("a")[0]
    await ctx.grade(reply, RUBRIC)
    assert "polite" in reply.metrics
    assert not reply.judge_failure
    assert metrics_of(ctx)["completion_tokens"] > 100 + 32


async def test_the_policy_can_judge_by_alias_and_its_verdicts_are_not_replies(llama):
    words = f"models.policy.path={llama}", "models.judge.alias=policy", "models.judge.sampling.max_tokens=40"
    ctx = context_of(*words)
    (reply,) = replies_of("a")
    await ctx.grade(reply, RUBRIC)
    assert "polite" in reply.metrics and not ctx.policy_replies
