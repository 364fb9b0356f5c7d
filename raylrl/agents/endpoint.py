"""One attempt of a user's own agent: each of its calls is sampled, recorded, and joined to the one that it extends."""

import asyncio
from bisect import bisect_left
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from raylrl.agents.acting import said_in
from raylrl.agents.protocol import ChatRequest, Json, Refusal, completion
from raylrl.errors import ContextOverflow, ModelFailure, PromptTooLong
from raylrl.messages import Message
from raylrl.models.chat import Chat
from raylrl.records import Reply

if TYPE_CHECKING:
    from raylrl.rollout.named_model import NamedModel

GROUP = "endpoint"


@dataclass(frozen=True)
class Call:
    reply: Reply
    gist: list[Any] | None
    """Of its request and its answer. None if the agent saw only a part of the tokens."""


class OpenEndpoint:
    def __init__(self, model: "NamedModel", chat: Chat, trajectory_id: str, *, is_eval: bool) -> None:
        self._is_eval = is_eval
        self.model, self._model, self._chat, self._id = model.name, model, chat, trajectory_id
        self._calls: list[Call] = []
        self._failure: Exception | None = None
        self._overflow: PromptTooLong | None = None
        self._answering: set[asyncio.Task[Any]] = set()
        self._is_open = False

    async def __aenter__(self) -> Self:
        from raylrl.agents.server import Session, the_server

        self._server, self._is_open = the_server(), True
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
            raise Refusal("This endpoint has closed.", 401, "invalid_api_key")
        self._answering.add(task := asyncio.create_task(self._answer(request)))
        task.add_done_callback(self._answering.discard)
        try:
            return await task
        except Refusal:
            raise
        except PromptTooLong as error:
            is_ended, self._overflow = self._model.ends_overflows and self._calls and not self._overflow, error
            if is_ended:
                return completion(self.model, {"role": "assistant", "content": ""}, "length", self._chat.max_length, 0)
            raise Refusal(f"{error}.", code="context_length_exceeded") from None
        except Exception as error:
            self._failure = error
            raise Refusal(str(error), 500, "server_error") from None

    async def _answer(self, request: ChatRequest) -> Json:
        messages = request.conversation()
        gist, parent = list(map(_gist, messages)), None
        for call in self._calls:
            if call.gist and len(call.gist) < len(gist) and gist[: len(call.gist)] == call.gist:
                parent = call if parent is None or len(call.gist) >= len(parent.gist or []) else parent
        try:
            after = parent and self._model.ids_after(parent.reply, messages[len(parent.gist or []) :])
            ids = after or self._chat.encode_prompt(messages)
        except PromptTooLong:
            raise
        except ValueError as error:
            raise Refusal(f"{error}.") from None
        most = request.max_completion_tokens or request.max_tokens
        own = request.model_dump(include={"temperature", "top_p"}, exclude_none=True) if self._is_eval else {}
        reply = await self._model.one_turn(messages, ids, self._model.sampling(own), most, salt=self._id)
        reply.id, reply.parent = f"{self._id}/{len(self._calls)}", parent.reply.id if parent else None
        is_cut, self._overflow = self._cut_at_stop(reply, request.stops), None
        said = self._said(reply, request)
        self._calls.append(Call(reply, None if is_cut else [*gist, _gist(said)]))
        return completion(self.model, said, reply.finish_reason, len(ids), len(reply.token_ids))

    def _said(self, reply: Reply, request: ChatRequest) -> Message:
        if request.reads_calls and not reply.truncated and (parsed := self._model.read_calls(reply)).calls:
            said, thinking = said_in(reply, parsed), parsed.thinking
            for stop in request.stops:
                said["content"] = said["content"].partition(stop)[0]
        else:
            thinking, end, answer = reply.text.rpartition("</think>")
            said = {"role": "assistant", "content": answer.lstrip() if end else answer}
        return said | {"reasoning_content": thinking.removeprefix("<think>").strip()} if thinking else said

    def _cut_at_stop(self, reply: Reply, stops: list[str]) -> bool:
        """Leaves the reply as it would be had the engine stopped at the token that completed the string."""
        if not any(it in reply.text for it in stops):
            return False

        def has_stop(count: int) -> bool:
            return any(it in self._chat.decode(reply.token_ids[:count]) for it in stops)

        count = bisect_left(range(len(reply.token_ids) + 1), True, key=has_stop)
        reply.token_ids, reply.logprobs, reply.finish_reason = reply.token_ids[:count], reply.logprobs[:count], "stop"
        kept = bisect_left(reply.version_starts, count)
        reply.versions, reply.version_starts = reply.versions[:kept], reply.version_starts[:kept]
        text = self._chat.decode(reply.token_ids)
        reply.text = text[: min(text.index(it) for it in stops if it in text)]
        return True


def _gist(message: Message) -> Any:
    """What must stay the same. Clients trim text, and write a call's id and JSON in their own ways."""
    calls = [it["function"] for it in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), calls, message.get("tools")
