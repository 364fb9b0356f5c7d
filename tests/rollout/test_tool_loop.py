import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel

from raylrl import SandboxFailure, quoted, with_tools
from raylrl.errors import UsageError
from raylrl.models.tool_calls import ParsedReply
from raylrl.records import Episode, Reply
from raylrl.report.metrics import policy_metrics
from raylrl.rollout.tool_loop import as_assistant_message
from raylrl.tasks.tools import Toolbox, ToolCallError
from raylrl.training.batches import chains_of, scored_groups
from tests.support.batches import examples_of
from tests.support.local import context_of
from tests.support.models import BROKEN_CALL, CALL
from tests.support.runs import tiny
from tests.support.turns import REWRITING, dictated, logprob_gap


def add(a: int, b: int) -> int:
    """Returns the sum."""
    return a + b


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def test_tools_that_never_return_starve_no_later_call():
    release = threading.Event()

    def hang() -> None:
        release.wait()

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    tools = Toolbox([hang, add])
    try:
        for _ in range(3):
            with pytest.raises(ToolCallError, match="did not finish"):
                await tools.call("hang", {}, 0.01)
        assert await tools.call("add", {"a": 2, "b": 3}, 5) == "5"
    finally:
        release.set()


def test_no_two_turns_share_a_calls_id():
    parsed = ParsedReply("", calls=[("add", {})] * 2)
    replies = [Reply("policy", "", "stop", id=name, token_ids=[5]) for name in ("1-0/0.0", "1-0/0.1")]
    call_ids = set()
    for reply in replies:
        call_ids.update(tool_call["id"] for tool_call in as_assistant_message(reply, parsed)["tool_calls"])
    assert len(call_ids) == 4


async def test_turns_extend_the_exact_tokens_and_only_the_models_own_are_trained(llama):
    ctx = dictated(llama, f"Let me see. {CALL}{call('add', a=5, b='4')}", "It is 9.")
    (reply,) = await ctx.model("policy").act("2 + 3 + 4?", [add])
    first, chat = reply.earlier[0], ctx.job.chat("policy")
    assert (reply.text, reply.ending, reply.parent) == ("It is 9.", "answered", first.id)
    assert reply.metrics == {"turns": 2, "tool_calls": 2, "tool_errors": 0}
    assert [message["content"] for message in reply.prompt[2:]] == ["Let me see.", "5", "9"]
    assert "Returns the sum." in chat.decode(first.prompt_ids)
    assert '"name": "add"' in quoted(reply.prompt)
    reply.reward = 1
    (example,) = examples_of([[reply]], ctx.settings).values()
    assert [example.ids[span].tolist() for span in example.turns] == [first.token_ids, reply.token_ids]
    ((start, end),) = example.observations
    results = "<tool_response>\n5\n</tool_response>\n<tool_response>\n9\n</tool_response>"
    assert (
        chat.decode(example.ids[start:end].tolist(), keep_special_tokens=True)
        == f"\n<|turn|>user\n{results}<|end|>\n<|turn|>assistant\n"
    )


async def test_a_trajectory_counts_once_in_its_baseline_and_in_the_figures(llama):
    ctx = dictated(llama, CALL, "no", CALL, CALL, "5")
    long, short = await ctx.model("policy").act("2 + 3?", [add], n=2)
    long.reward = 1.0
    short.reward = 0.0
    episode = Episode("1-0", "row", {}, [long, short])
    assert len(examples_of(scored_groups("policy", [episode]), ctx.settings)) == 2
    assert len(long.turns) == 4
    assert (long.advantage, short.advantage) == pytest.approx((0.5**0.5, -(0.5**0.5)), abs=1e-5)
    metrics = policy_metrics("policy", [episode], 1)
    assert (metrics["policy/reward"], metrics["policy/turns"]) == (0.5, 2.5)
    assert metrics["policy/reply_tokens"] == sum(len(turn.token_ids) for turn in [*long.turns, short]) / 2


async def slow(seconds: float):
    await asyncio.sleep(seconds)


def fragile(text: str):
    raise KeyError(text)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (BROKEN_CALL, "your tool call cannot be read"),
        ("<tool_call>[1]</tool_call>", 'an object with a "name"'),
        ('<tool_call>{"name": "add", "arguments": 3}</tool_call>', '"arguments" must be an object'),
        (r'<tool_call>{"name": "fragile", "arguments": {"text": "\ud800"}}</tool_call>', "cannot be read"),
        (call("ad", a=1), "there is no tool ad. Did you mean add?"),
        (call("add", a="x", c=1), "a: Input should be a valid integer"),
        (call("add", a=1), "b: Field required"),
        (call("fragile", text="k"), "KeyError: 'k'"),
        (call("slow", seconds=9), "slow did not finish within 0.2 s"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_as_an_error(llama, text, error):
    policy = dictated(llama, text, "Sorry.").model("policy")
    (reply,) = await policy.act("Go.", [add, slow, fragile], tool_timeout_s=0.2)
    assert reply.prompt[-1]["content"].startswith("Error: ")
    assert error in reply.prompt[-1]["content"]
    assert (reply.text, reply.metrics["tool_errors"], len(chains_of(reply))) == ("Sorry.", 1, 1)


async def test_our_own_failure_in_a_tool_is_not_the_models_to_learn_from(llama):
    def run(code: str):
        raise SandboxFailure("gone")

    with pytest.raises(SandboxFailure):
        await dictated(llama, call("run", code="")).model("policy").act("Go.", [run])


@pytest.mark.parametrize(
    ("budget", "words", "ending", "turns"),
    [
        ({"max_turns": 3}, [], "turns", 3),
        ({"max_tokens": 5}, [], "length", 1),
        ({"max_total_tokens": 20}, [], "tokens", 1),
        ({"max_total_tokens": 80}, [], "tokens", 1),
        ({"max_total_tokens": 150}, [], "tokens", 2),
        ({}, ["models.policy.max_model_len=650"], "context", 2),
    ],
)
async def test_a_spent_budget_ends_a_trajectory_with_its_reason(llama, budget, words, ending, turns):
    (reply,) = await dictated(llama, *[CALL] * 9, words=words).model("policy").act("Go.", [add], **budget)
    assert (reply.ending, len(reply.turns)) == (ending, turns)
    spent = len(reply.prompt_ids + reply.token_ids) - len(reply.turns[0].prompt_ids)
    assert spent <= budget.get("max_total_tokens", spent)


class Point(BaseModel):
    x: int


async def test_arguments_arrive_as_their_types(llama):
    def move(schema: Point, way: Literal["up", "down"] = "up") -> dict:
        return {way: schema.x}

    (reply,) = await dictated(llama, call("move", schema={"x": "3"}), "Done.").model("policy").act("Go.", [move])
    assert reply.prompt[-1]["content"] == '{"up": 3}'
    parameters = reply.prompt[0]["tools"][0]["function"]["parameters"]
    assert parameters["required"] == ["schema"]
    assert parameters["properties"]["way"]["enum"] == ["up", "down"]


def test_a_function_that_cannot_be_a_tool_is_refused_by_name():
    def untyped(a): ...

    def opaque(a: asyncio.Lock): ...

    for tools, cause in (
        ([untyped], "a must be"),
        ([opaque], "no JSON schema"),
        ([lambda: 0], "name"),
        ([add, add], "same"),
    ):
        with pytest.raises(UsageError, match=cause):
            with_tools("Go.", tools)


async def test_code_runs_in_the_sandbox(llama):
    ctx = dictated(
        llama, call("python", code="print(6 * 7)") + call("python", code="import socket; socket.socket()"), "42"
    )
    (reply,) = await ctx.model("policy").act("Go.", [context_of().sandbox.python])
    assert reply.prompt[-2]["content"] == "42\n"
    assert "PermissionError" in reply.prompt[-1]["content"]


@pytest.mark.parametrize(
    "words", [[], [f"models.policy.chat_template={REWRITING}", "models.policy.sampling.min_tokens=1"]]
)
async def test_sampler_and_learner_agree_on_every_turn(caller, words):
    policy = context_of(*tiny(caller), "models.policy.sampling.temperature=0.9", *words).model("policy")
    replies = await policy.act("2 + 3?", [add], n=40, max_turns=3)
    assert {len(reply.turns) for reply in replies} == {1, 2, 3}
    assert all(len(chains_of(reply)) == 1 for reply in replies)
    assert len({reply.group for reply in replies}) == 1 and logprob_gap(caller, replies) < 1e-4
