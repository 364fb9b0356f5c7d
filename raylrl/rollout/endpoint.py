"""One attempt of a user's own agent: each of its calls is sampled, recorded, and joined to the one that it extends."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from raylrl.config.models import Sampling
from raylrl.conversation.types import Message
from raylrl.errors import ContextOverflow, ModelFailure, PromptTooLong, UsageError
from raylrl.records import UNAPPLIED, Reply
from raylrl.rollout.cutting import cut_to_fit
from raylrl.rollout.openai_api import UNSERVED, ApiError, ChatRequest, Json, Session, completion, shared_server
from raylrl.rollout.sampler import Sampler
from raylrl.rollout.tool_loop import as_assistant_message

GROUP = "endpoint"


@dataclass(frozen=True)
class RecordedCall:
    reply: Reply
    keys: list[Any] | None
    """Its request and its answer, as `_match_key` gives them. None if the agent saw only a part of the tokens."""


class OpenEndpoint:
    def __init__(self, model: Sampler, trajectory_id: str) -> None:
        self._is_eval = model.episode.is_eval
        self.model, self._model, self._chat, self._id = model.name, model, model.chat, trajectory_id
        self._calls: list[RecordedCall] = []
        self._failure: Exception | None = None
        self._overflow: PromptTooLong | None = None
        self._answering: set[asyncio.Task[Any]] = set()
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._server, self._is_open = shared_server(), True
        self.base_url = self._server.base_url
        self.api_key = self._server.admit(Session(self.model, self._complete, asyncio.get_running_loop()))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A failure of ours is raised as itself, whatever the agent made of it."""
        self._server.revoke(self.api_key)
        self._is_open = False
        for task in self._answering:
            task.cancel()
        if self._failure and isinstance(error, Exception | None):
            raise self._failure from None
        if self._overflow and isinstance(error, Exception):
            kind = ContextOverflow if self._calls else ModelFailure
            raise kind(f"the agent gave up, as {self._overflow}", "too_long") from None

    @property
    def reply(self) -> Reply:
        if self._is_open:
            raise ValueError("read an endpoint's reply after its `async with` block")
        if not self._calls:
            raise self._overflow or ValueError("the agent made no call to the endpoint; give it base_url and api_key")
        *earlier, last = (it.reply for it in self._calls)
        last.earlier, last.group, last.metrics["turns"] = earlier, GROUP, len(self._calls)
        last.ending = "context" if self._overflow else "length" if last.truncated else "answered"
        return last

    async def _complete(self, request: ChatRequest) -> Json:
        if not self._is_open:
            raise ApiError("This endpoint has closed.", 401, "invalid_api_key")
        self._answering.add(task := asyncio.create_task(self._answer(request)))
        task.add_done_callback(self._answering.discard)
        try:
            return await task
        except ApiError:
            raise
        except PromptTooLong as error:
            is_ended, self._overflow = (
                self._model.episode.truncates_on_overflow and self._calls and not self._overflow,
                error,
            )
            if is_ended:
                return completion(self.model, {"role": "assistant", "content": ""}, "length", self._chat.max_length, 0)
            raise ApiError(f"{error}.", code="context_length_exceeded") from None
        except Exception as error:
            self._failure = error
            raise ApiError(str(error), 500, "server_error") from None

    async def _answer(self, request: ChatRequest) -> Json:
        self._check_served(request)
        messages = self._model.as_given(request.conversation())
        keys = list(map(_match_key, messages))
        parent = self._extended_by(keys)
        max_tokens = request.max_completion_tokens or request.max_tokens
        sampling = self._sampling(request)
        room = self._chat.max_length - sampling.capped(max_tokens).max_tokens
        try:
            prompt, ids = self._prompt(messages, parent, room)
        except PromptTooLong:
            raise
        except ValueError as error:
            raise ApiError(f"{error}.") from None
        reply = await self._model.one_turn(prompt, ids, sampling, max_tokens, self._id, request.stops)
        reply.id, reply.parent = f"{self._id}/{len(self._calls)}", parent.reply.id if parent else None
        is_cut, self._overflow = reply.text != self._chat.decode(reply.token_ids), None
        said = self._said(reply, request)
        self._calls.append(RecordedCall(reply, None if is_cut else [*keys, _match_key(said)]))
        return completion(self.model, said, reply.finish_reason, len(ids), len(reply.token_ids))

    def _sampling(self, request: ChatRequest) -> Sampling:
        """Counts the request's fields that have no effect, so that the run can name them."""
        asked = request.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        sampling = self._model.sampling(asked if self._is_eval else {})
        for name in request.unapplied_fields(sampling.model_dump()):
            self._model.episode.counts[UNAPPLIED + name] += 1
        return sampling

    def _check_served(self, request: ChatRequest) -> None:
        """These stop the run, as an agent that swallowed the error would be trained on something else."""
        if name := request.unserved_field():
            raise UsageError(f"The agent sent `{name}`, which the endpoint does not serve. {UNSERVED[name]}")
        settings, asked = self._model.episode.settings, request.model or ""
        if settings.has_model(asked) and settings.target_of(asked) != settings.target_of(self.model):
            raise UsageError(
                f'The agent asked the endpoint of {self.model} for the model "{asked}". '
                f'Open ctx.model("{asked}").endpoint() for those calls'
            )

    def _extended_by(self, keys: list[Any]) -> RecordedCall | None:
        """The latest of the longest calls whose request and answer begin the request with these `keys`."""
        parent, longest = None, 0
        for call in self._calls:
            if call.keys and longest <= len(call.keys) < len(keys) and keys[: len(call.keys)] == call.keys:
                parent, longest = call, len(call.keys)
        return parent

    def _prompt(
        self, messages: list[Message], parent: RecordedCall | None, room: int
    ) -> tuple[list[Message], list[int]]:
        """The messages as the model sees them, with the tools' results cut to fit, and their ids."""
        counts = self._model.episode.counts
        if parent is None:
            return cut_to_fit(messages, self._chat.encode_prompt, room, counts)
        said, *added = messages[len(parent.reply.prompt) :]
        added, ids = cut_to_fit(added, partial(self._model.ids_after, parent.reply), room, counts)
        return [*parent.reply.prompt, said, *added], ids

    def _said(self, reply: Reply, request: ChatRequest) -> Message:
        if request.reads_calls and not reply.truncated and (parsed := self._model.read_calls(reply)).calls:
            if request.parallel_tool_calls is False:  # As under vLLM's server.
                parsed = replace(parsed, calls=parsed.calls[:1])
            said, thinking = as_assistant_message(reply, parsed), parsed.thinking
            for stop in request.stops:
                said["content"] = said["content"].partition(stop)[0]
        else:
            thinking, end, answer = reply.text.rpartition("</think>")
            if end:
                answer = answer.lstrip()
            elif reply.starts_in_reasoning or answer.lstrip().startswith("<think>"):  # It never closed its reasoning.
                thinking, answer = answer.lstrip(), ""
            said = {"role": "assistant", "content": answer}
        return said | {"reasoning_content": thinking.removeprefix("<think>").strip()} if thinking else said


def _match_key(message: Message) -> Any:
    """What identifies a message that an agent sends back. Clients trim text, and rewrite a call's id and JSON."""
    calls = [it["function"] for it in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), calls, message.get("tools"), message.get("chat_template_kwargs")
