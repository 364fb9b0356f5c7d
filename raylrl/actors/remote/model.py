"""The service, in one Ray actor, through which a run calls a model behind an OpenAI-compatible API.

Every rollout worker's calls to the model pass through that actor, and so share its rate limits and its cached verdicts.
A *verdict* is a judge's answer. It is cached for reuse under the query's `verdict_cache_key`.
"""

import asyncio
from dataclasses import replace
from pathlib import Path

from raylrl.actors.remote.client import Client
from raylrl.actors.remote.verdict_file import VerdictFile
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.settings import Settings
from raylrl.records import ChatQuery, ChatResult, Health
from raylrl.tasks.verdict_cache import VerdictCache
from raylrl.tasks.verdicts import ask_for_finished_verdicts


class RemoteModel:
    def __init__(self, name: str, settings: Settings, api_key: str | None, waits_out_outages: bool = False) -> None:
        """With `waits_out_outages`, a call waits for a server that is down to come back, instead of failing."""
        self._name = name
        self._settings = settings.models[name]
        self._client = Client(name, self._settings, api_key, waits_out_outages=waits_out_outages)
        verdict_folder = settings.verdicts
        verdict_file = VerdictFile(Path(verdict_folder) / f"{name}.jsonl") if verdict_folder else None
        self._verdict_cache = VerdictCache(verdict_file)
        self._tokens_used = 0

    async def start(self) -> None:
        """Connects to the server, and works out the judge's identity, which is part of each stored verdict's key."""
        await self._client.connect()
        # A server may move, so the model's name in the API identifies the judge better than its URL does. If the model
        # has no such name, the client falls back to our name for it, such as "judge", and the URL must serve instead.
        has_own_name = self._client.served_model_name != self._name
        model_id = self._client.served_model_name if has_own_name else self._settings.url
        self._judge_identity = [model_id, self._settings.extra_body]
        if self._settings.chat_template_kwargs:
            self._judge_identity.append(self._settings.chat_template_kwargs)

    async def health(self) -> Health:
        """Reports an outage that calls are waiting out, if there is one."""
        retry_policy = self._client.retry_policy
        return Health(outage=retry_policy.outage_error if retry_policy else None)

    async def pop_tokens_used(self) -> int:
        """Returns how many tokens the server has read and written since the last call of this method."""
        tokens_used = self._tokens_used
        self._tokens_used = 0
        return tokens_used

    async def answer(self, query: ChatQuery) -> ChatResult:
        """Returns `query.n` answers. A verdict that is stored, or that is being asked for already, is reused."""
        if query.verdict_cache_key is None:
            return await self._request(query)
        # A call is paid for even if its callers are cancelled, so it goes on until its verdict is stored.
        return await asyncio.shield(self._verdict_cache.answer(self._judge_identity, query, self._request_verdicts))

    async def _request_verdicts(self, query: ChatQuery) -> ChatResult:
        if self._client.supports_regex:
            # This first asks with no bound on the judge's reasoning, as a bounded pattern is slow to compile. It asks
            # again, with a short bound, only for an answer that was cut off.
            return await ask_for_finished_verdicts(query, self._request)
        return await self._request(query)

    async def _request(self, query: ChatQuery) -> ChatResult:
        """Returns `query.n` answers from the server, in as few calls as the server allows."""
        is_greedy = not query.sampling.temperature
        if query.n > 1 and is_greedy:  # The answers would all be alike, and vLLM refuses such a request.
            result = await self._complete(query, n=1)
            return replace(result, completions=result.completions * query.n)

        results = []
        if self._client.supports_n:
            results.append(await self._complete(query, query.n))
        missing_count = query.n - sum(len(result.completions) for result in results)
        results += await gather_or_cancel(self._complete(query, n=1) for _ in range(missing_count))

        completions = []
        for result in results:
            completions += result.completions
        return ChatResult(
            completions=completions,
            prompt_tokens=sum(result.prompt_tokens for result in results),
            completion_tokens=sum(result.completion_tokens for result in results),
            latency_s=max(result.latency_s for result in results),
            notes=results[-1].notes,  # Each result lists all the fields that the server has refused so far.
        )

    async def _complete(self, query: ChatQuery, n: int) -> ChatResult:
        """Makes one call for up to `n` answers, and counts its tokens."""
        result = await self._client.complete(query, n)
        self._tokens_used += result.prompt_tokens + result.completion_tokens
        return result
