"""How providers end an answer or refuse a request, in their own words."""

import json

import pytest

from raylrl.config.models import Sampling
from raylrl.errors import ModelFailure, RunError
from raylrl.records import ChatQuery
from tests.support.judge import Answer, remote
from tests.support.local import said

VERDICT = ChatQuery(said("Judge."), 1, Sampling(), verdict_cache_key="verdict")


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def completion(**choice):
    return {"choices": [{"message": {"content": '{"score": 1'}, **choice}]}


async def verdict_after(judge, status, body):
    judge.script = lambda request: Answer(status=status, body=json.dumps(body), headers={"retry-after-ms": 1})
    model = await remote(judge.url, "models.judge.retries=1")
    result = await model.answer(VERDICT)
    return result.completions[0]


@pytest.mark.parametrize(
    ("choice", "named"),
    [
        ({"finish_reason": "insufficient_system_resource"}, "insufficient_system_resource"),
        ({"finish_reason": "network_error"}, "network_error"),
        ({"finish_reason": "stopped_by_a_new_kind_of_fault"}, "new_kind"),
        ({"finish_reason": None}, "None"),
        ({}, "None"),
        ({"finish_reason": "stop", "error": {"code": 502, "message": "Provider disconnected"}}, "disconnected"),
    ],
)
async def test_a_verdict_that_is_not_said_to_have_ended_normally_does_not_count(judge, choice, named):
    with pytest.raises(ModelFailure, match=named) as failure:
        await verdict_after(judge, 200, completion(**choice))
    assert failure.value.kind == "server" and len(judge.requests) == 2


@pytest.mark.parametrize(
    ("choice", "ending"),
    [
        ({"finish_reason": "eos"}, "stop"),
        ({"finish_reason": "eos_token"}, "stop"),
        ({"finish_reason": "STOP"}, "stop"),
        ({"finish_reason": "end_turn"}, "stop"),
        ({"finish_reason": "model_length"}, "length"),
        ({"finish_reason": "MAX_TOKENS"}, "length"),
        ({"finish_reason": "sensitive"}, "refused"),
        ({"finish_reason": "content_filter: PROHIBITED_CONTENT", "message": None}, "refused"),
    ],
)
async def test_each_providers_word_for_an_ending_is_understood(judge, choice, ending):
    answer = await verdict_after(judge, 200, completion(**choice))
    assert answer.finish_reason == ending


OVERFLOWS = {
    "llama.cpp": (400, error("request (69716 tokens) exceeds the available context size (65536 tokens)")),
    "llama.cpp as its own fault": (500, error("the request exceeds the available context size, try increasing it")),
    "SGLang": (400, {"message": "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens)."}),
    "Gemini": (400, [error("The input token count (5000) exceeds the maximum number of tokens allowed (4096).")]),
    "TGI": (422, {"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096."}),
    "xAI": (400, {"error": "This model's maximum prompt length is 131072 but the request contains 537812 tokens."}),
    "Groq": (400, error("Please reduce the length of the messages or completion.")),
    "Bedrock": (400, {"message": "Input is too long for requested model."}),
    "DashScope": (400, error("Range of input length should be [1, 30720]")),
    "Kimi": (400, error("Your request exceeded model token limit: 8192")),
    "a gateway's success": (200, error("Provider returned error", metadata={"raw": "prompt is too long"})),
}


@pytest.mark.parametrize("provider", OVERFLOWS)
async def test_an_overflow_is_the_replys_failure_and_is_not_sent_again(judge, provider):
    with pytest.raises(ModelFailure) as failure:
        await verdict_after(judge, *OVERFLOWS[provider])
    assert failure.value.kind == "too_long" and len(judge.requests) == 1


@pytest.mark.parametrize(
    ("status", "body", "advice"),
    [
        (400, [error("API key not valid. Please pass a valid API key.")], "api_key_env"),
        (400, [error("API key expired. Please renew the API key.")], "api_key_env"),
        (400, {"code": "invalid-argument", "error": "Incorrect API key provided."}, "api_key_env"),
        (400, error("You have reached your specified workspace API usage limits."), "no quota"),
        (400, {"errors": ["Invalid API key."]}, "api_key_env"),
        (400, error("Access denied.", code="Arrearage"), "no quota"),
        (400, error("Blocked.", code="blocked_api_access"), "no quota"),
        (400, error("Budget has been exceeded! Current cost: 9.8, Max budget: 9.0"), "no quota"),
        (429, [error("Your project has exceeded its monthly spending cap.")], "no quota"),
    ],
)
async def test_a_bad_key_or_a_spending_cap_ends_the_run_whatever_its_status(judge, status, body, advice):
    with pytest.raises(RunError, match=advice):
        await verdict_after(judge, status, body)
    assert len(judge.requests) == 1


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, [error("You exceeded your current quota, please check your plan and billing details.")], "rate_limit"),
        (429, error("Input tokens exceed your limit for this minute."), "rate_limit"),
        (500, error("context deadline exceeded"), "server"),
        (400, error("max_completion_tokens is too large: 9000."), "bad_request"),
        (400, error("Failed to generate JSON.", failed_generation="It says: invalid API key"), "bad_request"),
        (400, error("Bad field.", input=["invalid API key"]), "bad_request"),
        (400, error("Bad field.", input=[["I am out of credits"]]), "bad_request"),
        (403, error("Your input was flagged.", metadata={"flagged_input": "insufficient_quota"}), "refused"),
        (200, completion(finish_reason="abort", message={"content": "credit balance is too low"}), "server"),
    ],
)
async def test_like_words_in_another_error_or_in_quoted_text_mean_neither(judge, status, body, kind):
    with pytest.raises(ModelFailure) as failure:
        await verdict_after(judge, status, body)
    assert failure.value.kind == kind
