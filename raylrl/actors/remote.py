"""A model behind an OpenAI-compatible URL. All workers' calls pass through one of these, and share its limit."""

import asyncio
from typing import Any

import openai

from raylrl.config.models import Sampling
from raylrl.config.secrets import without_password
from raylrl.config.settings import Settings
from raylrl.errors import ModelFailure, RunError, UsageError
from raylrl.records import Completion, Message

NOT_IN_OPENAI_API = ("min_tokens", "top_k", "repetition_penalty")  # Sent only if set; vLLM and SGLang take them.
MAX_ERROR_LENGTH = 300
CONNECT_TIMEOUT_S = 10


class RemoteModel:
    """The client does the retrying: with backoff, or for as long as `Retry-After` asks."""

    def __init__(self, name: str, settings: Settings, api_key: str | None) -> None:
        self._name, self._api_key = name, api_key
        self._settings = model = settings.models[name]
        self._where = f"{name} at {without_password(str(model.url))}"
        timeout = openai.Timeout(model.timeout_s, connect=CONNECT_TIMEOUT_S)
        # Without a key of its own the client would send $OPENAI_API_KEY, to whichever server this is.
        self._client = openai.AsyncOpenAI(
            base_url=model.url, api_key=api_key or "none", timeout=timeout, max_retries=model.retries
        )
        self._slots = asyncio.Semaphore(model.concurrency)
        self._refusal: RunError | None = None

    async def start(self) -> None:
        """Finds an unreachable server now, before anything else is paid for."""
        served = await self._served_models()
        if not self._settings.path and len(served) > 1:
            raise UsageError(f"{self._where} serves {', '.join(served[:10])}. Name one in models.{self._name}.path.")
        self._model = self._settings.path or next(iter(served), self._name)

    async def _served_models(self) -> list[str]:
        for retries in (0, self._settings.retries):
            try:
                page = await self._client.with_options(max_retries=retries).models.list()
                return [model.id for model in page.data]
            except openai.AuthenticationError as error:
                raise self._key_refused(error) from None
            except openai.APIConnectionError as error:
                if type(error.__cause__).__name__ == "ReadTimeout":  # It is there, but busy.
                    return []
                cause = str(error.__cause__ or "") or str(error)
            except Exception:  # It answered, and not every server lists its models.
                return []
        raise RunError(f"Cannot reach {self._where}: {cause}. Start the server, or correct models.{self._name}.url.")

    async def complete(self, messages: list[Message], sampling: Sampling) -> Completion:
        async with self._slots:
            if self._refusal:
                raise self._refusal
            try:
                return _completion(await self._request(messages, sampling))
            except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
                self._refusal = self._key_refused(error)
            except openai.NotFoundError as error:
                advice = f"Check models.{self._name}.path, and that models.{self._name}.url ends as the API's, in /v1."
                self._refusal = RunError(
                    f'{self._where} has no model "{self._model}": {self._describe(error)} {advice}'
                )
            except (openai.APIError, ValueError) as error:
                raise ModelFailure(self._describe(error)) from None
            raise self._refusal

    async def _request(self, messages: Any, sampling: Sampling) -> Any:
        extras = sampling.model_dump(include=set(NOT_IN_OPENAI_API), exclude_defaults=True)
        return await self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            extra_body=extras | self._settings.extra_body,
        )

    def _key_refused(self, error: Exception) -> RunError:
        advice = f"Set models.{self._name}.api_key_env to the variable that holds a valid key."
        return RunError(f"{self._where} refuses the key: {self._describe(error)} {advice}")

    def _describe(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        return (text.replace(self._api_key, "***") if self._api_key else text)[:MAX_ERROR_LENGTH]


def _completion(response: Any) -> Completion:
    try:
        choice = response.choices[0]
        text = choice.message.content
    except (AttributeError, IndexError, KeyError, TypeError):
        raise ValueError("the server's answer is not a chat completion") from None
    return Completion(finish_reason=choice.finish_reason or "stop", text=text if isinstance(text, str) else "")
