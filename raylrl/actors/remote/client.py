"""The calls to an OpenAI-compatible server. Its library retries: with backoff, or for as long as `Retry-After` asks."""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from raylrl.actors.remote.dialect import Dialect
from raylrl.actors.remote.outcomes import cause_of, ending_of
from raylrl.actors.remote.retry import RetryPolicy
from raylrl.actors.remote.transport import Call, Quota, Transport, current_call
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.secrets import without_password
from raylrl.errors import ModelFailure, RunError, UsageError
from raylrl.records import ChatQuery, ChatResult, Completion

MAX_ERROR_LENGTH = 300
CONNECT_TIMEOUT_S = 10
BYTES_PER_TOKEN = 4
CONTEXT_STEP, FILLER_TOKENS = 512, 64  # People choose contexts that are multiples of the first.
GREETING = ChatQuery([{"role": "user", "content": "Hello."}], 1, Sampling(max_tokens=16))


class Client:
    model: str

    def __init__(
        self, name: str, settings: ModelSettings, api_key: str | None, *, waits_out_outages: bool = False
    ) -> None:
        self._name, self._settings, self._api_key = name, settings, api_key
        self._where = f"{name} at {without_password(str(settings.url))}"
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._quota = Quota(settings.requests_per_minute, settings.tokens_per_minute)
        transport = Transport(self._quota, settings.timeout_s)
        self._api, self._api_without_retries = (self._open(transport, it) for it in (settings.retries, 0))
        self._dialect = Dialect(settings)
        self._fatal: RunError | None = None
        self._is_limit: dict[int, bool] = {}
        self.retry_policy = RetryPolicy(partial(self._complete, GREETING, 1)) if waits_out_outages else None

    def _open(self, transport: Transport, retries: int) -> openai.AsyncOpenAI:
        url = urlsplit(str(self._settings.url))
        # The library sends what its variables name, such as an organisation and headers, to whichever server this is.
        is_openai = (url.hostname or "").endswith(".openai.com")
        hidden = {
            name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_") and not is_openai
        }
        try:
            return openai.AsyncOpenAI(
                base_url=url._replace(query="").geturl(),
                default_query=dict(parse_qsl(url.query)),
                api_key=self._api_key or "none",
                timeout=openai.Timeout(self._settings.timeout_s, connect=CONNECT_TIMEOUT_S),
                max_retries=retries,
                http_client=transport,
            )
        finally:
            os.environ.update(hidden)

    @property
    def takes_n(self) -> bool:
        return "n" not in self._dialect.refused

    @property
    def takes_patterns(self) -> bool:
        return self._dialect.takes_patterns

    async def connect(self) -> None:
        """Finds an unreachable server now, before anything else is paid for."""
        listing = await self._served_models()
        served = [it.id for it in listing]
        if not self._settings.path and len(served) > 1:
            raise UsageError(f"{self._where} serves {', '.join(served[:10])}. Name one in models.{self._name}.path.")
        self.model = self._settings.path or next(iter(served), self._name)
        self._dialect.is_vllm = any(getattr(it, "owned_by", None) == "vllm" for it in listing)

    async def complete(self, query: ChatQuery, n: int) -> ChatResult:
        """Returns from one to `n` answers, as not every server takes `n`."""
        async with self._slots:  # Calls that wait out an outage keep their slots, and so hold back the rest.
            call = partial(self._complete, query, n)
            return await (self.retry_policy.call(call) if self.retry_policy else call())

    async def _complete(self, query: ChatQuery, n: int) -> ChatResult:
        while True:  # Each further round follows a refused field, of which there are few.
            body = self._dialect.body(query, n)
            try:
                return await self._request(body, query)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if _cause(error) != "bad_request" or not self._dialect.learn(body, str(error), error.param):
                    raise self._explained(error) from None
            except (openai.APIError, ValueError) as error:
                raise self._explained(error) from None

    async def _served_models(self) -> list[Any]:
        for api in (self._api_without_retries, self._api):
            try:
                page = await api.models.list()
                return [model for model in page.data if model.id]
            except openai.AuthenticationError as error:
                if not self._settings.path:
                    raise self._explained(error) from None
                self.model = self._settings.path
                with suppress(ModelFailure):  # Anthropic's listing wants the key in another header than its chat does.
                    await self._complete(GREETING, 1)
                return []
            except openai.APIConnectionError as error:
                if type(error.__cause__).__name__ == "ReadTimeout":  # It is there, but busy.
                    return []
                cause = str(error.__cause__ or "") or str(error)
            except Exception:  # It answered, and not every server lists its models.
                return []
        raise RunError(f"Cannot reach {self._where}: {cause}. Start the server, or correct models.{self._name}.url.")

    async def _request(self, body: dict[str, Any], query: ChatQuery) -> ChatResult:
        if self._fatal:
            raise self._fatal
        n = body.get("n", 1)
        # OpenAI counts a request's whole budget against the limit, however little of it is used.
        prompt_tokens = sum(len(it["content"].encode()) for it in query.messages) / BYTES_PER_TOKEN
        call = Call(prompt_tokens + n * query.sampling.max_tokens, is_verdict=query.key is not None)
        current_call.set(call)
        response = await self._api.chat.completions.create(model=self.model, messages=body["messages"], extra_body=body)
        completions = _completions(response)[:n]
        if len(completions) < n:
            self._dialect.refused.add("n")
        used = [_count(response, name) for name in ("prompt_tokens", "completion_tokens")]
        self._quota.tokens.charge(max(sum(used) - call.tokens, 0))
        if await self._was_cut(body, used[0], prompt_tokens):
            raise ModelFailure(
                f"{self._where} read only {used[0]} tokens of the prompt, and dropped the rest. "
                "Give it a longer context, as with OLLAMA_CONTEXT_LENGTH",
                "too_long",
            )
        notes = [f"{self._where} {note}." for note in self._dialect.notes()]
        return ChatResult(completions, used[0], used[1], time.monotonic() - call.sent_at, notes=notes)

    async def _was_cut(self, body: dict[str, Any], counted: int, estimated: float) -> bool:
        """Ollama cuts a long prompt without a word. If a count suggests that, a longer prompt must count for more."""
        is_round = abs(counted - round(counted / CONTEXT_STEP) * CONTEXT_STEP) <= 4
        if counted < 1000 or not (is_round or estimated > 1.5 * counted):
            return False
        if counted not in self._is_limit:
            *earlier, last = body["messages"]
            longer = body | {"messages": [*earlier, last | {"content": last["content"] + " and" * FILLER_TOKENS}]}
            longer |= {name: 16 for name in ("max_tokens", "max_completion_tokens") if name in body}
            try:
                response = await self._api.chat.completions.create(model=self.model, messages=[], extra_body=longer)
            except openai.APIError:  # A server that refuses a long prompt does not cut one.
                return False
            self._is_limit[counted] = _count(response, "prompt_tokens") < counted + FILLER_TOKENS / 2
        return self._is_limit[counted]

    def _explained(self, error: Exception) -> Exception:
        """A `RunError` if no later call can do better, and else a `ModelFailure`."""
        key, cause, call = f"models.{self._name}", _cause(error), current_call.get()
        said = call.flaw if call and call.flaw else str(error)
        if self._api_key:
            said = said.replace(self._api_key, "***")
        text = " ".join(said.split())[:MAX_ERROR_LENGTH]
        if cause == "no_credit":
            self._fatal = RunError(f"{self._where} has no quota left: {text} Add credit, or raise its spending limit.")
        elif cause == "bad_key":
            advice = f"Set {key}.api_key_env to the variable that holds a valid key."
            self._fatal = RunError(f"{self._where} refuses the key: {text} {advice}")
        elif cause == "no_model":
            advice = f"Check {key}.path, and that {key}.url ends as the API's, in /v1."
            self._fatal = RunError(f'{self._where} has no model "{self.model}": {text} {advice}')
        return self._fatal or ModelFailure(text, cause)


def _cause(error: Exception) -> str:
    if isinstance(error, openai.APIStatusError):
        return cause_of(error.status_code, error.response.text)
    if isinstance(error, openai.APIConnectionError):
        return "timeout" if isinstance(error, openai.APITimeoutError) else "connection"
    return "server"


def _completions(response: Any) -> list[Completion]:
    try:
        return [_completion(choice) for choice in response.choices]
    except (AttributeError, KeyError, TypeError):
        raise ValueError("the server's answer is not a chat completion") from None


def _completion(choice: Any) -> Completion:
    """The transport has turned down every answer that was broken off."""
    if choice.message is None:  # A filter may leave nothing of it.
        return Completion("refused", text="")
    if choice.message.refusal:
        return Completion("refused", text=str(choice.message.refusal))
    content = choice.message.content
    if isinstance(content, list):  # Some reasoning models answer in parts.
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return Completion(ending_of(choice.finish_reason) or "stop", text=content if isinstance(content, str) else "")


def _count(response: Any, name: str) -> int:
    count = getattr(response.usage, name, 0)
    return count if isinstance(count, int) else 0
