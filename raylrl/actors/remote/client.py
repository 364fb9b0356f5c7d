"""Calls an OpenAI-compatible server through the openai library, and turns the library's errors into ours.

The library itself retries a failed call: with growing pauses, or after as long as the header `Retry-After` asks.
A `ModelFailure` fails only the one call, and a `RunError` ends the run.
"""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from raylrl.actors.remote.dialect import Dialect
from raylrl.actors.remote.http_client import CallState, HttpClient, Quota, current_call
from raylrl.actors.remote.outcomes import classify_http_error, normalize_finish_reason
from raylrl.actors.remote.retry import RetryPolicy
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.secrets import mask_url_secrets
from raylrl.errors import ModelFailure, RunError, UsageError
from raylrl.records import ChatQuery, ChatResult, Completion

MAX_ERROR_LENGTH = 300
MAX_MODELS_SHOWN = 10
CONNECT_TIMEOUT_S = 10
BYTES_PER_TOKEN = 4  # For an estimate of a prompt's tokens, as the server's tokenizer is unknown.
SHORT_ANSWER_TOKENS = 16
# A cheap query that any working server answers.
TEST_QUERY = ChatQuery([{"role": "user", "content": "Hello."}], n=1, sampling=Sampling(max_tokens=SHORT_ANSWER_TOKENS))

# These are for noticing that a server has cut a prompt. See `Client._was_prompt_truncated`.
SMALLEST_CONTEXT = 1000  # A prompt with fewer tokens is assumed to fit any server's context.
CONTEXT_MULTIPLE = 512  # People choose context lengths that are multiples of this.
CONTEXT_TOLERANCE = 4  # A count of tokens within this distance of such a multiple looks like a context length.
MAX_OVERESTIMATE = 1.5  # The most by which our estimate of a prompt's tokens should exceed the server's count.
FILLER_TOKENS = 64  # How many tokens are added to a prompt, to test whether the server's count grows.


class Client:
    """The connection to one remote model."""

    served_model_name: str
    """The model's name on the server. `connect` sets it."""

    def __init__(
        self, name: str, settings: ModelSettings, api_key: str | None, *, waits_out_outages: bool = False
    ) -> None:
        """With `waits_out_outages`, a call waits for a server that is down to come back, instead of failing."""
        self._name = name
        self._settings = settings
        self._api_key = api_key
        self._model_at_url = f"{name} at {mask_url_secrets(str(settings.url))}"
        self._concurrency_limit = asyncio.Semaphore(settings.concurrency)
        self._quota = Quota(settings.requests_per_minute, settings.tokens_per_minute)
        http_client = HttpClient(self._quota, settings.timeout_s)
        self._api = self._open_api(http_client, retries=settings.retries)
        self._api_without_retries = self._open_api(http_client, retries=0)
        self._dialect = Dialect(settings)  # It builds request bodies, and learns which fields the server refuses.
        self._fatal_error: RunError | None = None  # Once this is set, every later call raises it at once.
        # For each count of prompt tokens that has been tested, whether the server truncates prompts to that count.
        self._is_context_limit: dict[int, bool] = {}
        self.retry_policy: RetryPolicy | None = None
        if waits_out_outages:
            self.retry_policy = RetryPolicy(test_call=partial(self._complete, TEST_QUERY, n=1))

    def _open_api(self, http_client: HttpClient, retries: int) -> openai.AsyncOpenAI:
        url = urlsplit(str(self._settings.url))
        # The library's constructor reads the variables OPENAI_*, and would send their values, such as an organisation
        # and headers, to any server. So the variables are unset during the call, unless the server is OpenAI's.
        hidden_variables = {}
        if not (url.hostname or "").endswith(".openai.com"):
            for variable in list(os.environ):
                if variable.startswith("OPENAI_"):
                    hidden_variables[variable] = os.environ.pop(variable)
        try:
            return openai.AsyncOpenAI(
                base_url=url._replace(query="").geturl(),
                default_query=dict(parse_qsl(url.query)),
                api_key=self._api_key or "none",  # The library demands a key, even for a server that needs none.
                timeout=openai.Timeout(self._settings.timeout_s, connect=CONNECT_TIMEOUT_S),
                max_retries=retries,
                http_client=http_client,
            )
        finally:
            os.environ.update(hidden_variables)

    @property
    def supports_n(self) -> bool:
        """Whether the server can give several answers in one call. This is assumed until a call shows otherwise."""
        return "n" not in self._dialect.refused_fields

    @property
    def supports_regex(self) -> bool:
        """Whether the server can constrain an answer to match a regular expression."""
        return self._dialect.supports_regex

    async def connect(self) -> None:
        """Finds the model's name on the server. Raises if the server cannot be reached, so that the run fails early."""
        served_models = await self._list_models()
        served_names = [model.id for model in served_models]
        if self._settings.path:  # For a remote model, the setting `path` is its name in the API.
            self.served_model_name = self._settings.path
        elif len(served_names) > 1:
            shown = ", ".join(served_names[:MAX_MODELS_SHOWN])
            raise UsageError(f"{self._model_at_url} serves {shown}. Name one in models.{self._name}.path.")
        else:
            self.served_model_name = served_names[0] if served_names else self._name
        self._dialect.is_vllm = any(getattr(model, "owned_by", None) == "vllm" for model in served_models)

    async def complete(self, query: ChatQuery, n: int) -> ChatResult:
        """Returns from one to `n` answers, as not every server gives several in one call."""
        # A call that waits out an outage still counts toward `concurrency`, and so keeps further calls from piling up.
        async with self._concurrency_limit:
            if self.retry_policy:
                return await self.retry_policy.call_through_outages(partial(self._complete, query, n))
            return await self._complete(query, n)

    async def _complete(self, query: ChatQuery, n: int) -> ChatResult:
        """Makes the request, and makes it again without any field that the server says it does not take."""
        while True:  # The loop ends, as each further round gives up one of the few optional fields.
            body = self._dialect.request_body(query, n)
            try:
                return await self._request(body, query)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                is_bad_request = _failure_cause(error) == "bad_request"  # As opposed to "too_long", for example.
                found_refused_field = is_bad_request and self._dialect.record_refused_fields(
                    body, str(error), error.param
                )
                if not found_refused_field:
                    raise self._translate_error(error) from None
            except (openai.APIError, ValueError) as error:
                raise self._translate_error(error) from None

    async def _list_models(self) -> list[Any]:
        """Returns the models that the server lists, or none if it is there but does not list them.

        The first try has no retries, so that a server which answers with an error costs no time. Only a server that
        cannot be reached is tried again.
        """
        for api in (self._api_without_retries, self._api):
            try:
                page = await api.models.list()
                return [model for model in page.data if model.id]
            except openai.AuthenticationError as error:
                if not self._settings.path:
                    raise self._translate_error(error) from None
                # The key may still be valid: Anthropic's list of models wants it in another header than its chat API
                # does. So a chat request tests the key. A bad key raises `RunError`, which is not suppressed.
                self.served_model_name = self._settings.path
                with suppress(ModelFailure):
                    await self._complete(TEST_QUERY, n=1)
                return []
            except openai.APIConnectionError as error:
                if type(error.__cause__).__name__ == "ReadTimeout":  # The server is there, but busy.
                    return []
                cause = str(error.__cause__ or "") or str(error)
            except Exception:  # The server answered, and not every server lists its models.
                return []
        raise RunError(
            f"Cannot reach {self._model_at_url}: {cause}. Start the server, or correct models.{self._name}.url."
        )

    async def _request(self, body: dict[str, Any], query: ChatQuery) -> ChatResult:
        """Sends `body`, with the library's retries, and returns the answers. It raises the library's own errors."""
        if self._fatal_error:
            raise self._fatal_error
        n = body.get("n", 1)
        estimated_prompt_tokens = sum(len(message["content"].encode()) for message in query.messages) / BYTES_PER_TOKEN
        # OpenAI counts all that a request may use against the limit, however little of it is used.
        estimated_tokens = estimated_prompt_tokens + n * query.sampling.max_tokens
        # Only a judge's query has this key. The HTTP client rejects a judge's answer that has no `finish_reason`.
        is_verdict = query.verdict_cache_key is not None
        call = CallState(estimated_tokens=estimated_tokens, is_verdict=is_verdict)
        current_call.set(call)  # The HTTP client beneath the library reads and updates this.
        # The fields go in `extra_body`, which the library sends as it is, as some are not in OpenAI's API.
        response = await self._api.chat.completions.create(
            model=self.served_model_name, messages=body["messages"], extra_body=body
        )

        completions = _read_completions(response)[:n]
        if len(completions) < n:  # The server has ignored the field.
            self._dialect.refused_fields.add("n")
        prompt_tokens = _read_token_count(response, "prompt_tokens")
        completion_tokens = _read_token_count(response, "completion_tokens")
        tokens_beyond_estimate = max(prompt_tokens + completion_tokens - call.estimated_tokens, 0)
        self._quota.tokens.charge(tokens_beyond_estimate)  # The HTTP client has charged the estimate already.
        if await self._was_prompt_truncated(body, prompt_tokens, estimated_prompt_tokens):
            raise ModelFailure(
                f"{self._model_at_url} read only {prompt_tokens} tokens of the prompt, and dropped the rest. "
                "Give it a longer context, as with OLLAMA_CONTEXT_LENGTH",
                kind="too_long",
            )
        notes = [f"{self._model_at_url} {note}." for note in self._dialect.describe_refused_fields()]
        latency_s = time.monotonic() - call.sent_at
        return ChatResult(completions, prompt_tokens, completion_tokens, latency_s, notes=notes)

    async def _was_prompt_truncated(self, body: dict[str, Any], counted_tokens: int, estimated_tokens: float) -> bool:
        """Returns whether the server cut the prompt to fit its context, as Ollama does without saying so.

        The server's count of the prompt's tokens is suspect if it looks like a context length, or is far below our
        estimate. A longer prompt is then sent, and if the count does not grow with it, the count is the server's limit.
        """
        if counted_tokens < SMALLEST_CONTEXT:
            return False
        nearest_usual_context = round(counted_tokens / CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE
        looks_like_context = abs(counted_tokens - nearest_usual_context) <= CONTEXT_TOLERANCE
        is_far_below_estimate = estimated_tokens > MAX_OVERESTIMATE * counted_tokens
        if not looks_like_context and not is_far_below_estimate:
            return False

        if counted_tokens not in self._is_context_limit:
            longer_body = _with_longer_prompt(body)
            try:
                # The messages in `extra_body` replace the empty list.
                response = await self._api.chat.completions.create(
                    model=self.served_model_name, messages=[], extra_body=longer_body
                )
            except openai.APIError:  # A server that refuses a long prompt does not cut one.
                return False
            added_tokens = _read_token_count(response, "prompt_tokens") - counted_tokens
            self._is_context_limit[counted_tokens] = added_tokens < FILLER_TOKENS / 2
        return self._is_context_limit[counted_tokens]

    def _translate_error(self, error: Exception) -> Exception:
        """Returns our error for the library's: a `RunError` if no later call can succeed, or else a `ModelFailure`."""
        call = current_call.get()
        # If our HTTP client rejected a response, its reason says more than the status that the library saw.
        text = call.rejection_reason if call and call.rejection_reason else str(error)
        if self._api_key:
            text = text.replace(self._api_key, "***")
        text = " ".join(text.split())[:MAX_ERROR_LENGTH]

        setting = f"models.{self._name}"
        cause = _failure_cause(error)
        if cause == "no_credit":
            advice = "Add credit, or raise its spending limit."
            self._fatal_error = RunError(f"{self._model_at_url} has no quota left: {text} {advice}")
        elif cause == "bad_key":
            advice = f"Set {setting}.api_key_env to the variable that holds a valid key."
            self._fatal_error = RunError(f"{self._model_at_url} refuses the key: {text} {advice}")
        elif cause == "no_model":
            advice = f"Check {setting}.path, and that {setting}.url ends as the API's, in /v1."
            self._fatal_error = RunError(
                f'{self._model_at_url} has no model "{self.served_model_name}": {text} {advice}'
            )
        return self._fatal_error or ModelFailure(text, cause)


def _with_longer_prompt(body: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the request whose prompt has about `FILLER_TOKENS` more, and that asks for a short answer."""
    *earlier_messages, last_message = body["messages"]
    longer_message = last_message | {"content": last_message["content"] + " and" * FILLER_TOKENS}
    longer_body = body | {"messages": [*earlier_messages, longer_message]}
    for limit_field in ("max_tokens", "max_completion_tokens"):
        if limit_field in body:
            longer_body[limit_field] = SHORT_ANSWER_TOKENS
    return longer_body


def _failure_cause(error: Exception) -> str:
    """Returns the word for why a call failed, such as "bad_key" or "timeout"."""
    if isinstance(error, openai.APIStatusError):
        return classify_http_error(error.status_code, error.response.text)
    if isinstance(error, openai.APITimeoutError):
        return "timeout"
    if isinstance(error, openai.APIConnectionError):
        return "connection"
    return "server"


def _read_completions(response: Any) -> list[Completion]:
    try:
        return [_read_completion(choice) for choice in response.choices]
    except (AttributeError, KeyError, TypeError):
        raise ValueError("the server's answer is not a chat completion") from None


def _read_completion(choice: Any) -> Completion:
    """Returns one of a response's choices as a `Completion`. `HttpClient` has already rejected broken ones."""
    if choice.message is None:  # A content filter may leave nothing of the answer.
        return Completion("refused", text="")
    if choice.message.refusal:
        return Completion("refused", text=str(choice.message.refusal))
    content = choice.message.content
    if isinstance(content, list):  # Some reasoning models answer in parts.
        content = "".join(part["text"] for part in content if part["type"] == "text")
    text = content if isinstance(content, str) else ""
    return Completion(normalize_finish_reason(choice.finish_reason) or "stop", text=text)


def _read_token_count(response: Any, field: str) -> int:
    """Returns one of the response's counts of tokens, or 0 if the server does not give it."""
    count = getattr(response.usage, field, 0)
    return count if isinstance(count, int) else 0
