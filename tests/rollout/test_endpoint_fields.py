"""The fields of an agent's request that the endpoint cannot enforce."""

import openai
import pytest

from raylrl.data.items import Item
from raylrl.records import Episode
from raylrl.rollout.rollouts import Rollouts
from raylrl.training.batches import chains_of
from tests.rollout.test_endpoint import ADD, served
from tests.support.local import said
from tests.support.messages import lines_naming
from tests.support.turns import dictated

NAMED = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    ("choice", "order"),
    [
        ("auto", ""),
        ("required", "Answer with a call to one of the tools."),
        (NAMED, "Answer with a call to the tool add."),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}, "Call no tool but add."),
    ],
)
async def test_a_tool_choice_is_asked_for_in_the_prompt_of_one_sequence(llama, choice, order):
    async with served(dictated(llama, "One.", "Two.")) as (endpoint, ask):
        await ask(said("a"), tools=[ADD], tool_choice=choice)
        await ask(said("a", "One.", "b"), tools=[ADD], tool_choice=choice)
    first_question = next(turn for turn in endpoint.reply.prompt if turn["role"] == "user")
    assert first_question["content"] == f"a\n\n{order}".strip()
    assert len(chains_of(endpoint.reply)) == 1


async def test_a_choice_of_a_tool_that_is_not_offered_is_an_error(llama):
    async with served(dictated(llama, "One.")) as (_, ask):
        with pytest.raises(openai.BadRequestError, match="names sub"):
            await ask(said("a"), tools=[ADD], tool_choice={"type": "function", "function": {"name": "sub"}})


@pytest.mark.usefixtures("cluster")
async def test_the_run_names_once_the_fields_that_it_does_not_apply(llama, capsys):
    ctx = dictated(llama, "One.")
    harmless = {"frequency_penalty": 0, "top_p": 1, "user": "me", "logit_bias": {}}
    async with served(ctx) as (_, ask):
        unapplied = {"seed": 0, "logprobs": True, "presence_penalty": 0.5, "temperature": 0.2}
        answer = await ask(said("a"), **harmless, **unapplied, extra_body={"min_p": 0.1})
    assert answer.message.content == "One."

    async def played():
        return Episode("1-0", "row", {}, [], ctx.counts)

    rollouts = Rollouts(ctx.job)
    for _ in range(2):
        await rollouts._await_episode(played(), Item("row", {}), "1-0")
    fields = "logprobs, min_p, presence_penalty, seed, temperature"  # None of the harmless ones is among them.
    (notice,) = lines_naming(capsys.readouterr().err, "endpoint", fields)
    assert not any(field in notice for field in harmless)
