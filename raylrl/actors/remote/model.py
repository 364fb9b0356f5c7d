"""A remote model as a service. All workers' calls pass through one of these, and so share its limits and verdicts."""

import asyncio
import errno
import json
from dataclasses import replace
from pathlib import Path

from raylrl.actors.remote.client import Client
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.settings import Settings
from raylrl.errors import RunError, UsageError
from raylrl.records import ChatQuery, ChatResult, Completion, Health
from raylrl.tasks.verdict_cache import VerdictCache
from raylrl.tasks.verdicts import complete_verdicts

VERDICTS_FORMAT = 1


class VerdictFile:
    """Verdicts that have been paid for, in a file that only grows. Memory holds just where each one is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}
        try:
            self._index()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"Cannot read the verdicts in {path}: {error.strerror}.") from None

    def get(self, key: str) -> list[Completion] | None:
        if key not in self._offsets:
            return None
        with self._path.open("rb") as stream:
            stream.seek(self._offsets[key])
            return [Completion(it["finish_reason"], text=it["text"]) for it in json.loads(stream.readline())["answers"]]

    def __setitem__(self, key: str, completions: list[Completion]) -> None:
        answers = [{"text": it.text, "finish_reason": it.finish_reason} for it in completions]
        line = json.dumps({"format": VERDICTS_FORMAT, "key": key, "answers": answers}).encode() + b"\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+", buffering=0) as stream:  # One write, so that another run's cannot split it.
                is_open_ended = stream.tell() and stream.seek(-1, 2) >= 0 and stream.read(1) != b"\n"
                content = b"\n" + line if is_open_ended else line
                if stream.write(content) == len(content):
                    self._offsets[key] = stream.tell() - len(line)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk costs only the verdict's reuse.
                raise RunError(f"Cannot keep a verdict in {self._path}: {error.strerror}.") from None

    def _index(self) -> None:
        with self._path.open("rb") as stream:
            offset = 0
            for line in stream:
                try:
                    entry = json.loads(line)
                    version, key = entry["format"], entry["key"]
                except (ValueError, KeyError, TypeError):  # A crash cut it short. The judge is asked again.
                    pass
                else:
                    if version != VERDICTS_FORMAT:
                        raise UsageError(f"{self._path} is in format {version}. Read it with a newer raylrl.")
                    self._offsets[key] = offset
                offset += len(line)


class RemoteModel:
    def __init__(self, name: str, settings: Settings, api_key: str | None, waits_out_outages: bool = False) -> None:
        self._name, self._settings = name, settings.models[name]
        self._client = Client(name, self._settings, api_key, waits_out_outages=waits_out_outages)
        stored = VerdictFile(Path(settings.verdicts) / f"{name}.jsonl") if settings.verdicts else None
        self._verdicts = VerdictCache(stored)
        self._tokens = 0

    async def start(self) -> None:
        await self._client.connect()
        # A server may move, so its URL identifies the judge only if its model has no name of its own.
        model = self._settings.url if self._client.model == self._name else self._client.model
        self._identity = [model, self._settings.extra_body]
        if self._settings.chat_template_kwargs:
            self._identity.append(self._settings.chat_template_kwargs)

    async def health(self) -> Health:
        return Health(outage=self._client.retry_policy.outage if self._client.retry_policy else None)

    async def take_tokens(self) -> int:
        """The tokens that the server has read and written since the last call of this method."""
        tokens, self._tokens = self._tokens, 0
        return tokens

    async def answer(self, query: ChatQuery) -> ChatResult:
        if query.key is None:
            return await self._request(query)
        # A call is paid for even if its callers are cancelled, so it goes on until its verdict is stored.
        return await asyncio.shield(self._verdicts.answer(self._identity, query, self._request_verdicts))

    async def _request_verdicts(self, query: ChatQuery) -> ChatResult:
        return await (complete_verdicts(query, self._request) if self._client.takes_patterns else self._request(query))

    async def _request(self, query: ChatQuery) -> ChatResult:
        if query.n > 1 and not query.sampling.temperature:  # They would be alike, and vLLM refuses the request.
            one = await self._complete(query, 1)
            return replace(one, completions=one.completions * query.n)
        first = [await self._complete(query, query.n)] if self._client.takes_n else []
        missing = query.n - sum(len(it.completions) for it in first)
        parts = first + await gather_or_cancel(self._complete(query, 1) for _ in range(missing))
        return ChatResult(
            completions=[it for part in parts for it in part.completions],
            prompt_tokens=sum(it.prompt_tokens for it in parts),
            completion_tokens=sum(it.completion_tokens for it in parts),
            latency_s=max(it.latency_s for it in parts),
            notes=parts[-1].notes,
        )

    async def _complete(self, query: ChatQuery, n: int) -> ChatResult:
        result = await self._client.complete(query, n)
        self._tokens += result.prompt_tokens + result.completion_tokens
        return result
