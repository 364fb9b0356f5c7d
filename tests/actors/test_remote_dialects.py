"""Servers that take less than the whole protocol, and the quota."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import pytest

from raylrl import Rubric
from raylrl.config.models import Sampling
from raylrl.errors import ModelFailure, RunError
from raylrl.records import ChatQuery
from tests.support.judge import Answer, remote
from tests.support.local import said

RUBRIC = Rubric("Judge.", {"score": (0, 3)})
QUESTION = ChatQuery(RUBRIC.prompt("a"), 1, Sampling(temperature=0.5, max_tokens=50), RUBRIC.pattern(50), RUBRIC)


async def test_a_reasoning_models_parameters_are_learned_from_its_refusals(judge):
    def script(request):
        if "max_tokens" in request:
            text = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
            return Answer(text, 400, code="unsupported_parameter")
        for parameter in ("temperature", "top_p"):
            if parameter in request:
                return Answer(f"Unsupported value: '{parameter}' does not support this value with this model.", 400)
        if request["messages"][0]["role"] == "system":
            return Answer("Unsupported value: 'messages[0].role' does not support 'system' with this model.", 400)
        return "fine"

    judge.script = script
    model = await remote(judge.url)
    answers = await asyncio.gather(*(model.answer(QUESTION) for _ in range(4)))
    assert [answer.completions[0].text for answer in answers] == ["fine"] * 4
    assert '"temperature"' in str(answers[0].notes)
    judge.requests.clear()
    await model.answer(QUESTION)
    (request,) = judge.requests
    assert request.keys() == {"model", "messages", "max_completion_tokens", "response_format"}
    assert request["messages"] == said("\n\n".join(message["content"] for message in QUESTION.messages))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("response_format", "This response_format type is unavailable now"),
        (
            "response_format",
            "Invalid parameter: 'response_format' of type 'json_schema' is not supported with this model.",
        ),
        ("repetition_penalty", "Unrecognized request argument supplied: repetition_penalty"),
        ("n", "'n' : number must be at most 1"),
        ("n", "Invalid n value (currently only n = 1 is supported)"),
        ("n", "Multiple candidates is not enabled for this model"),
        ("n", "Only one candidate can be specified in the current model"),
    ],
)
async def test_a_field_that_the_server_refuses_is_left_out(judge, field, message):
    judge.script = lambda request: Answer(message, 400) if field in request else "fine"
    question = replace(QUESTION, n=3, sampling=Sampling(repetition_penalty=1.1))
    model = await remote(judge.url)
    answer = await model.answer(question)
    assert [completion.text for completion in answer.completions] == ["fine"] * 3


async def test_a_server_that_answers_as_claude_does_can_judge(judge):
    def script(request):
        if {"temperature", "top_p"} <= request.keys():
            return Answer(
                "`temperature` and `top_p` cannot both be specified for this model. Please use only one.", 400
            )
        return Answer("", finish_reason="refusal") if request["messages"] == said("harm") else "fine"

    judge.script = script
    judge.listing_status = 401
    model = await remote(judge.url, "models.judge.path=claude")
    for sampling in (Sampling(temperature=0.7), Sampling(temperature=0.7, top_p=0.9)):
        assert (await model.answer(replace(QUESTION, sampling=sampling))).completions[0].text == "fine"
        assert judge.requests[-1]["temperature"] == 0.7
    assert len(judge.requests) == 4  # The key's trial, and one refusal of top_p.
    assert (await model.answer(ChatQuery(said("harm"), 1, Sampling()))).completions[0].finish_reason == "refused"
    judge.script = lambda request: Answer("bad key", 401)
    with pytest.raises(RunError, match="api_key_env"):
        await remote(judge.url, "models.judge.path=claude")


async def test_null_removes_a_field_and_vllm_is_left_no_default_to_fill_in(judge):
    judge.owner = "vllm"
    await (await remote(judge.url, "models.judge.extra_body.temperature=null")).answer(QUESTION)
    assert "temperature" not in judge.requests[0] and judge.requests[0]["top_p"] == 1


async def test_a_field_of_the_users_own_is_never_left_out(judge):
    judge.script = lambda request: Answer("Unsupported parameter: 'top_p'", 400)
    with pytest.raises(ModelFailure, match="top_p"):
        await (await remote(judge.url, "models.judge.extra_body.top_p=0.5")).answer(QUESTION)
    assert len(judge.requests) == 1


@pytest.mark.parametrize(("has_n", "sizes"), [(True, [3, 3]), (False, [3, 1, 1, 1, 1, 1])])
async def test_a_server_without_n_gets_a_call_for_each_answer(judge, has_n, sizes):
    judge.has_n = has_n
    model = await remote(judge.url)
    for _ in range(2):
        assert len((await model.answer(replace(QUESTION, n=3))).completions) == 3
    assert [request.get("n", 1) for request in judge.requests] == sizes


@pytest.mark.parametrize(
    ("owner", "setting", "fields"),
    [
        ("vllm", "auto", {"structured_outputs"}),
        ("vllm", "json_schema", {"response_format"}),
        ("openai", "auto", {"response_format"}),
        ("openai", "none", set()),
    ],
)
async def test_structured_output_is_asked_for_as_the_server_offers_it(judge, owner, setting, fields):
    judge.owner = owner
    await (await remote(judge.url, f"models.judge.structured_output={setting}")).answer(QUESTION)
    assert judge.requests[0].keys() & {"structured_outputs", "response_format"} == fields


@pytest.mark.parametrize(
    "answer",
    [
        Answer("no credit", 429, code="insufficient_quota"),
        Answer("no credit", 402),
        Answer("Your credit balance is too low", 400),
    ],
)
async def test_an_exhausted_quota_stops_at_once(judge, answer):
    judge.script = lambda request: answer
    model = await remote(judge.url, "models.judge.concurrency=1")
    errors = await asyncio.gather(*(model.answer(QUESTION) for _ in range(3)), return_exceptions=True)
    assert len(judge.requests) == 1
    assert all(isinstance(error, RunError) and "no quota" in str(error) for error in errors)


@pytest.mark.parametrize("limit", ["requests_per_minute=300", "tokens_per_minute=30000"])
async def test_calls_and_their_retries_keep_to_the_quota(judge, limit):
    judge.script = lambda request: (
        Answer("busy", 503, headers={"retry-after-ms": 1}) if len(judge.requests) < 4 else "fine"
    )
    model = await remote(judge.url, f"models.judge.{limit}")
    question = ChatQuery(said("x" * 200), 1, Sampling(max_tokens=50))  # 50 + 50 tokens: 0.2 s.
    await model.answer(question)
    await asyncio.gather(*(model.answer(question) for _ in range(4)))
    gaps = [later - earlier for earlier, later in pairwise(judge.times[1:])]
    assert len(gaps) == 6 and sum(gaps) > 6 * 0.2 - 0.15


@pytest.mark.parametrize(("limit", "words", "is_cut"), [(2048, 2100, True), (3000, 9000, True), (4096, 2048, False)])
async def test_a_prompt_that_the_server_has_cut_gets_no_verdict(judge, limit, words, is_cut):
    def as_ollama(request):
        read = min(len(request["messages"][-1]["content"].split()), limit)
        return Answer(body=json.dumps({"choices": [{"message": {"content": "3"}}], "usage": {"prompt_tokens": read}}))

    judge.script = as_ollama
    model = await remote(judge.url)
    for _ in range(2):
        with pytest.raises(ModelFailure, match=f"read only {limit} tokens") if is_cut else nullcontext() as caught:
            await model.answer(ChatQuery(said("the " * words), 1, Sampling()))
        assert not is_cut or caught.value.kind == "too_long"
    assert len(judge.requests) == 3  # The count is checked once.
