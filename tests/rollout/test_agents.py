"""Agents as frameworks write them: in task groups, and with the whole of OpenAI's request."""

import asyncio

import pytest

from raylrl import UsageError
from raylrl.data.items import Item
from raylrl.errors import CannotPlayBack, TaskError
from raylrl.training.reward_trial import try_rewards
from tests.rollout.test_endpoint import ADD, served
from tests.support.local import job_of, local_worker, said
from tests.support.models import CALL
from tests.support.runs import tiny
from tests.support.turns import dictated

TASK = """
import asyncio
from raylrl import ModelFailure, SandboxFailure, Task

class Grouped(Task):
    async def rollout(self, row, ctx):
        policy = ctx.model("policy")

        async def agent():
            async with policy.endpoint():
                pass

        async def wrapping():
            try:
                await agent()
            except Exception as error:
                raise RuntimeError("the agent failed") from error

        async def outage():
            raise ModelFailure("the judge is down")

        async def sandbox():
            raise SandboxFailure("the sandbox is down")

        async def bug():
            raise KeyError("mine")

        async def unwrapping():
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(bug())
            except ExceptionGroup as errors:
                raise errors.exceptions[0]

        async def overflow():
            replies[0] = await policy.extend(replies[0], "x" * 9000)

        async def caught_overflow():
            try:
                await overflow()
            except ModelFailure:
                replies[0].reward = 0.5

        replies = await policy.sample("hello")
        replies[0].reward = 1.0
        steps = dict(locals())
        async with asyncio.TaskGroup():
            async with asyncio.TaskGroup() as inner:
                for name in row["steps"]:
                    inner.create_task(steps[name]())
        return replies
"""


@pytest.fixture
def job(llama, tmp_path):
    (tmp_path / "grouped.py").write_text(TASK)
    return job_of(*tiny(llama), task=tmp_path / "grouped.py")


@pytest.mark.parametrize("step", ["agent", "wrapping"])
async def test_an_agent_in_a_task_group_passes_the_reward_trial(job, step):
    worker, items = local_worker(job), [Item("row", {"steps": [step, step]})]
    await try_rewards(job, worker, items)
    with pytest.raises(CannotPlayBack):
        await worker.score(items[0], {"policy": (await worker.rollout(Item("row", {"steps": []}), "1-0")).replies})


@pytest.mark.parametrize("step", ["outage", "sandbox"])
async def test_our_failure_in_a_task_group_costs_only_its_row(job, step):
    episode = await local_worker(job).rollout(Item("row", {"steps": [step, step]}), "1-0")
    assert episode.abort_reason.endswith("is down")
    assert [reply.reward for reply in episode.replies] == [None]


async def test_a_full_context_in_a_task_group_is_the_policys_failure(job):
    (reply,) = (await local_worker(job).rollout(Item("row", {"steps": ["overflow"]}), "1-0")).replies
    assert reply.failure == "context"


async def test_a_task_that_catches_a_full_context_still_does_after_another_row_let_one_escape(job):
    worker = local_worker(job)
    await worker.rollout(Item("escapes", {"steps": ["overflow"]}), "1-0")
    (reply,) = (await worker.rollout(Item("catches", {"steps": ["caught_overflow"]}), "1-1")).replies
    assert reply.reward == 0.5
    assert reply.failure is None


async def test_a_request_to_a_pool_carries_the_step_that_was_given_whatever_the_episodes_id(job):
    worker = local_worker(job)
    call = worker.pools.call
    steps = []

    async def recording_call(*arguments, step, **routing):
        steps.append(step)
        return await call(*arguments, **routing)

    worker.pools.call = recording_call
    await worker.rollout(Item("row", {"steps": []}), "7-0", step=3)
    assert steps == [3]


@pytest.mark.parametrize("step", ["bug", "unwrapping"])
async def test_our_failure_hides_no_bug_beside_it(job, step):
    with pytest.raises(TaskError, match="KeyError: 'mine'"):
        await local_worker(job).rollout(Item("row", {"steps": ["outage", step]}), "1-0")


async def test_the_runs_system_prompt_reaches_an_agent_that_has_none(llama):
    ctx = dictated(llama, "One.", "Two.", words=["system_prompt=Be brief."])
    async with served(ctx) as (endpoint, ask):
        await ask(said("a"))
        await ask(said("a", "One.", "b"))
    first, second = endpoint.reply.turns
    assert ctx.job.chat("policy").decode(second.prompt_ids).count("Be brief.") == 1
    assert second.parent == first.id


async def test_a_requests_template_variables_and_its_wish_for_one_call_are_used(llama):
    template = "{{ reasoning_effort }} {{ mood }}{% for m in messages %} {{ m.content }}{% endfor %}"
    ctx = dictated(llama, "One.", words=[f"models.policy.chat_template={template}"])
    async with served(ctx) as (endpoint, ask):
        await ask(said("a"), reasoning_effort="low", extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert ctx.job.chat("policy").decode(endpoint.reply.prompt_ids) == "low calm a"
    async with served(dictated(llama, CALL * 2)) as (_, ask):
        choice = await ask(said("a"), tools=[ADD], parallel_tool_calls=False, user="me", seed=3, store=False)
    assert len(choice.message.tool_calls) == 1


@pytest.mark.parametrize("body", [{"functions": [ADD["function"]]}, {"guided_regex": "a+"}, {"model": "judge"}])
async def test_a_field_that_would_change_the_meaning_stops_the_run_even_if_the_agent_swallows_it(llama, body):
    ctx = dictated(llama, "One.", words=[f"models.judge.path={llama}"])
    with pytest.raises(UsageError, match=next(iter(body))):
        async with served(ctx) as (_, ask):
            await asyncio.gather(ask(said("a"), extra_body=body), return_exceptions=True)


async def test_reasoning_that_is_never_closed_is_no_answer(llama):
    async with served(dictated(llama, "<think>It may be 5")) as (_, ask):
        message = (await ask(said("a"))).message
    assert (message.content, message.reasoning_content) == ("", "It may be 5")


@pytest.mark.parametrize(
    ("text", "content", "reasoning"),
    [
        ("<think>hm</think>\nEnd it with `</think>`.", "End it with `</think>`.", "hm"),
        ("The tag </think> ends reasoning.", "The tag </think> ends reasoning.", None),
        ("<think>hm</think>Five.\n<think>or six", "Five.\n", "hm\nor six"),
    ],
)
async def test_an_agent_gets_the_same_answer_that_a_task_would_grade(llama, text, content, reasoning):
    async with served(dictated(llama, text)) as (endpoint, ask):
        message = (await ask(said("a"))).message
    assert message.content == endpoint.reply.answer == content
    assert getattr(message, "reasoning_content", None) == reasoning
