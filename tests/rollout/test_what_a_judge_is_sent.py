"""A judge's settings reach it."""

from tests.support.judge import Answer, longer_wins
from tests.support.local import context_of, replies_of, said


def context(judge, *settings):
    return context_of(f"models.judge.url={judge.url}", *(f"models.judge.{setting}" for setting in settings))


async def test_what_the_user_set_is_sent_even_at_its_default_and_nothing_else_is(judge):
    ctx = context(judge, "sampling.temperature=1", "chat_template_kwargs.enable_thinking=false")
    await ctx.model("judge").sample([{"role": "user", "content": "a", "weight": 0}], repetition_penalty=1)
    (request,) = judge.requests
    del request["model"], request["max_tokens"]
    expected = {"temperature": 1, "repetition_penalty": 1, "chat_template_kwargs": {"enable_thinking": False}}
    assert request == {"messages": said("a")} | expected


async def test_attempts_hold_for_a_comparison(judge):
    judge.script = lambda request: longer_wins(request) if "could not be used" in str(request) else "Both are fine."
    assert await context(judge, "attempts=2").compare(replies_of("a", "bb"), "Long.", votes=1) == [-0.5, 0.5]
    assert len(judge.requests) == 4


async def test_attempts_hold_for_a_prompt_of_the_tasks_own(judge):
    answers = iter(["", Answer("7 or", finish_reason="length"), "7"])
    judge.script = lambda request: next(answers)
    (reply,) = replies_of("a")
    assert await context(judge, "attempts=3").judge(reply, said("Rate it.")) == "7"
    assert not reply.judge_failure
