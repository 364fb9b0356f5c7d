import asyncio

import pytest

from raylrl.actors.remote import retry as module
from raylrl.actors.remote.retry import RetryPolicy
from raylrl.errors import ModelFailure


class Server:
    def __init__(self):
        self.is_down = False
        self.calls = []

    async def answer(self, question):
        self.calls.append(question)
        await asyncio.sleep(0)
        if self.is_down or question == "poison":
            raise ModelFailure("status 500", "server")
        return question


async def test_calls_wait_out_an_outage_with_one_probe_among_them(monkeypatch):
    monkeypatch.setattr(module, "FIRST_PAUSE_S", 0.01)
    server = Server()
    retry_policy = RetryPolicy(lambda: server.answer("hello"))
    server.is_down = True
    waiting = asyncio.gather(*(retry_policy.call_through_outages(lambda n=n: server.answer(n)) for n in range(20)))
    await asyncio.sleep(0.1)
    assert retry_policy.outage_error == "status 500" and not waiting.done() and len(server.calls) < 30
    server.is_down = False
    assert await waiting == list(range(20)) and retry_policy.outage_error is None


async def test_a_request_that_alone_fails_is_no_outage():
    server = Server()
    retry_policy = RetryPolicy(lambda: server.answer("hello"))
    with pytest.raises(ModelFailure):
        await retry_policy.call_through_outages(lambda: server.answer("poison"))
    assert server.calls == ["poison", "hello"] * 2 and retry_policy.outage_error is None
