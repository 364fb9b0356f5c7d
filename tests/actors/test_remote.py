import asyncio
import socket

import pytest

from raylrl.actors.remote.client import Client
from raylrl.actors.remote.dialect import Dialect
from raylrl.config.models import ModelSettings, Sampling
from raylrl.errors import ModelFailure, RunError, UsageError
from raylrl.records import ChatQuery
from tests.support.judge import Answer, remote
from tests.support.local import said
from tests.support.messages import naming

AT_ONCE = {"retry-after-ms": 1}


async def ask(model, **sampling):
    return (await model.answer(ChatQuery(said("hello"), 1, Sampling(**sampling)))).completions[0]


async def test_a_request_carries_the_settings_and_only_standard_fields_by_default(judge):
    model = await remote(judge.url, "models.judge.path=big", "models.judge.extra_body.seed=3", key="k")
    await ask(model, temperature=0.5, max_tokens=9)
    await ask(model, repetition_penalty=1.1)
    expected = {"model": "big", "messages": said("hello"), "temperature": 0.5, "max_tokens": 9, "seed": 3}
    assert judge.requests[0] == expected and judge.requests[1]["repetition_penalty"] == 1.1
    assert judge.keys[0] == "Bearer k"


async def test_the_users_openai_key_is_not_sent_unasked(judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    await ask(await remote(judge.url))
    assert "private" not in judge.keys[0]


async def test_a_servers_only_model_is_taken_and_several_need_a_choice(judge):
    await ask(await remote(judge.url))
    assert judge.requests[0]["model"] == "scripted"
    judge.models = ["small", "large"]
    with pytest.raises(UsageError, match=r"small, large.*models.judge.path"):
        await remote(judge.url)


async def test_retry_after_is_honoured(judge):
    answers = iter([Answer(status=429, headers={"Retry-After": 1}), "fine"])
    judge.script = lambda request: next(answers)
    assert (await ask(await remote(judge.url))).text == "fine"
    assert judge.times[1] - judge.times[0] >= 0.95


@pytest.mark.parametrize(("status", "calls"), [(500, 6), (429, 6), (400, 1)])
async def test_retries_are_bounded(judge, status, calls):
    judge.script = lambda request: Answer("no luck", status, headers=AT_ONCE)
    with pytest.raises(ModelFailure, match="no luck"):
        await ask(await remote(judge.url))
    assert len(judge.requests) == calls


@pytest.mark.parametrize(("status", "advice"), [(401, "api_key_env"), (404, "models.judge.path")])
async def test_a_refusal_stops_at_once_and_shows_no_key(judge, status, advice):
    judge.script = lambda request: Answer("bad key sk-123", status)
    model = await remote(judge.url, "models.judge.concurrency=1", key="sk-123")
    errors = await asyncio.gather(*(ask(model) for _ in range(5)), return_exceptions=True)
    assert len(judge.requests) == 1
    assert all(isinstance(error, RunError) and advice in str(error) and "sk-123" not in str(error) for error in errors)


@pytest.mark.parametrize("body", ["<html>busy</html>", "{}", '{"choices": []}', '{"choices": [{}]}', "[1]"])
async def test_an_answer_that_is_no_completion_is_a_failure(judge, body):
    judge.script = lambda request: Answer(body=body, headers=AT_ONCE)
    with pytest.raises(ModelFailure):
        await ask(await remote(judge.url))
    assert len(judge.requests) == 6


@pytest.mark.parametrize("ending", ["error", "abort"])
async def test_a_verdict_that_the_server_broke_off_is_asked_for_again(judge, ending):
    answers = iter([Answer('{"score":1', finish_reason=ending, headers=AT_ONCE), '{"score":10}'])
    judge.script = lambda request: next(answers)
    assert (await ask(await remote(judge.url))).text == '{"score":10}'


async def test_moderation_refuses_one_reply_and_not_the_key(judge):
    answers = iter([Answer("This model requires moderation. Your input was flagged.", 403), "fine"])
    judge.script = lambda request: next(answers)
    model = await remote(judge.url)
    with pytest.raises(ModelFailure) as failure:
        await ask(model)
    assert failure.value.kind == "refused" and (await ask(model)).text == "fine"


async def test_the_deadline_bounds_a_call_whose_answer_trickles(judge):
    judge.script = lambda request: Answer("fine", trickle_s=0.1)
    model = await remote(judge.url, "models.judge.timeout_s=0.5", "models.judge.retries=0")
    with pytest.raises(ModelFailure) as failure:
        await asyncio.wait_for(ask(model), 5)
    assert failure.value.kind == "timeout"


async def test_a_urls_query_is_kept_and_openais_own_variables_stay_home(judge, monkeypatch):
    for name, value in {"ORG_ID": "private", "PROJECT_ID": "private", "CUSTOM_HEADERS": "X-Key: private"}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    await ask(await remote(f"{judge.url}?api-version=2026-01-01"))
    assert [path for path, _ in judge.seen] == [
        f"/v1/{route}?api-version=2026-01-01" for route in ("models", "chat/completions")
    ]
    assert "private" not in str(judge.seen)
    assert Client("judge", ModelSettings(url="https://api.openai.com/v1"), "k")._api.organization == "private"


async def test_a_refused_key_is_found_at_the_start_and_a_server_that_lists_no_models_is_fine(judge):
    judge.listing_status = 404
    assert (await ask(await remote(judge.url))).text
    judge.listing_status = 401
    with pytest.raises(RunError, match="api_key_env"):
        await remote(judge.url)


async def test_an_unreachable_server_is_found_at_the_start():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=naming("reach", "judge", "http://***@127.0.0.1")):
            await remote(f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}/v1", "models.judge.retries=0")


def test_what_is_meant_for_our_own_chat_template_is_not_sent():
    asked = ChatQuery([{"role": "user", "content": "a", "chat_template_kwargs": {"b": 1}}], 1, Sampling())
    assert Dialect(ModelSettings(url="http://localhost/v1")).request_body(asked, 1)["messages"] == said("a")
