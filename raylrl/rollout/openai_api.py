"""OpenAI's chat completions API, which each rollout worker serves to agents on loopback."""

import asyncio
import functools
import json
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, TypeAdapter, ValidationError

from raylrl.conversation.types import Message
from raylrl.messages import as_messages, joined_parts

Json = dict[str, Any]
BLOCKED_AFTER_S = 60
MAX_BODY_BYTES = 64 * 2**20
BLOCKED = (
    "This call blocks the event loop that must answer it. Use the async client, or run the agent with "
    "`await asyncio.to_thread(agent, ...)`."
)
# Fields of OpenAI's and vLLM's that would change the prompt, or the form of the answer. Each has what to do instead.
UNSERVED = {
    "functions": "Send `tools`",
    "guided_json": "Send `response_format`",
    "structured_outputs": "Send `response_format`",
    "guided_choice": "Ask for it in the prompt",
    "guided_regex": "Ask for it in the prompt",
    "guided_grammar": "Ask for it in the prompt",
    "continue_final_message": "Ask for it in the prompt",
    "documents": "Put them in the prompt",
    "chat_template": "Set the model's `chat_template`",
    "web_search_options": "Give the agent a tool for that",
    "audio": "Ask for text",
}
# Fields that are only for a provider's own records, and that nobody expects to change the answer.
BOOKKEEPING = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class ToolOffer(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "required"
    tools: list[ToolOffer]


class AllowedChoice(BaseModel):
    allowed_tools: AllowedTools


TOOL_CHOICE: TypeAdapter[ToolOffer | AllowedChoice] = TypeAdapter(ToolOffer | AllowedChoice)


class ChatRequest(BaseModel):
    """The run's own sampling applies, but for `temperature` and `top_p` in evaluation."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[Json]
    tools: list[ToolOffer] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    @staticmethod
    def read(body: bytes) -> "ChatRequest":
        try:
            return ChatRequest.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ApiError(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}.") from None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def unserved_field(self) -> str | None:
        for name, value in (self.model_extra or {}).items():
            if name in UNSERVED and value:
                return name
        return None

    def unapplied_fields(self, sampling: Json) -> list[str]:
        """Those that ask for something that the call, with this `sampling`, does not do. Zero and off ask nothing."""
        sent = {"temperature": self.temperature, "top_p": self.top_p} | (self.model_extra or {})
        names = []
        for name, value in sent.items():
            if value is None or name in BOOKKEEPING:
                continue
            is_unapplied = value != sampling[name] if name in sampling else bool(value) or name == "seed"
            if is_unapplied:
                names.append(name)
        return names

    def _tool_order(self) -> str:
        """What `tool_choice` demands, in words. It is empty where the model is free to choose."""
        choice = self.tool_choice
        if not self.tools or choice in (None, "auto", "none"):
            return ""
        if choice in ("required", "any"):
            return "Answer with a call to one of the tools."
        try:
            named = TOOL_CHOICE.validate_python(choice)
        except ValidationError:
            raise ApiError('tool_choice: expected "auto", "none", "required" or a named function.') from None
        allowed = named.allowed_tools if isinstance(named, AllowedChoice) else AllowedTools(tools=[named])
        names = [tool.function.name for tool in allowed.tools]
        if lacking := set(names) - {tool.function.name for tool in self.tools}:
            raise ApiError(f"tool_choice names {min(lacking)}, which is not among the tools.")
        if allowed.mode == "auto":
            return f"Call no tool but {' or '.join(names)}."
        return f"Answer with a call to the tool {' or '.join(names)}."

    def conversation(self) -> list[Message]:
        try:
            # Parts go on lines of their own, as under vLLM's server.
            turns = as_messages([it | {"content": joined_parts(it.get("content") or "", "\n")} for it in self.messages])
        except ValueError as error:
            raise ApiError(f"{error}.") from None
        if (wanted := self.response_format or {}).get("type", "text") != "text":
            # Asked for, and not enforced: the learner would not apply the same mask.
            described = wanted.get("json_schema")
            schema = described.get("schema") if isinstance(described, dict) else None
            turns[0]["content"] += f"\n\nAnswer in JSON{f', by this schema: {json.dumps(schema)}' if schema else '.'}"
        if order := self._tool_order():  # It is not enforced either.
            turns[0]["content"] += f"\n\n{order}"
        blank = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        functions = (blank | it.function.model_dump(exclude_none=True) for it in self.tools or [])
        schemas = [{"type": "function", "function": it} for it in functions]
        if schemas:
            turns.insert(0, {"role": "tools", "content": "", "tools": schemas})
        variables = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        variables |= self.chat_template_kwargs or {}
        if variables:
            turns[0]["chat_template_kwargs"] = variables
        return turns


def completion(model: str, message: Message, finish_reason: str, prompt_tokens: int, tokens: int) -> Json:
    if calls := message.get("tool_calls"):
        calls = [it | {"function": _with_text_arguments(it["function"])} for it in calls]
        message = message | {"content": message["content"] or None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else finish_reason}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": int(time.time())}
    return head | {"model": model, "choices": [choice | {"logprobs": None}], "usage": usage}


def as_events(answer: Json, request: ChatRequest) -> str:
    """The whole message is in the first chunk."""
    head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = answer["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [it | {"index": index} for index, it in enumerate(delta["tool_calls"])]
    parts: list[tuple[Json, str | None]] = [(delta, None), ({}, choice["finish_reason"])]
    chunks = [head | {"choices": [{"index": 0, "delta": it, "finish_reason": end}]} for it, end in parts]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": answer["usage"]})
    return "".join(f"data: {it}\n\n" for it in [*map(json.dumps, chunks), "[DONE]"])


def _with_text_arguments(function: Json) -> Json:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


@dataclass(frozen=True)
class Session:
    model: str
    complete: Callable[[ChatRequest], Awaitable[Json]]
    loop: asyncio.AbstractEventLoop


class Server:
    """A request's key names the endpoint that answers it.

    The server has a thread of its own, so that it can refuse an agent which blocks the worker's event loop.
    Otherwise each would wait for the other for good.
    """

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="endpoints", daemon=True).start()

    def admit(self, session: Session) -> str:
        """Returns its key."""
        self._sessions[key := f"sk-{secrets.token_hex(24)}"] = session
        return key

    def revoke(self, key: str) -> None:
        del self._sessions[key]

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # A call that its client has given up on is not trained on.
        await (runner := web.AppRunner(application, access_log=None, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.Event().wait()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._respond(request)
        except ApiError as refusal:
            return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})

    async def _respond(self, request: web.Request) -> web.Response:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            raise ApiError("This needs the api_key of an endpoint that is open.", 401, "invalid_api_key")
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": session.model, "object": "model", "created": 0, "owned_by": "raylrl"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            raise ApiError("This serves POST /v1/chat/completions. Set the agent to use chat completions.", 404)
        asked = ChatRequest.read(await request.read())
        answer = await _on_its_loop(session, asked)
        if asked.stream:
            return web.Response(text=as_events(answer, asked), content_type="text/event-stream")
        return web.json_response(answer)


async def _on_its_loop(session: Session, asked: ChatRequest) -> Json:
    async def complete() -> Json:
        return await session.complete(asked)

    try:
        is_free = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), session.loop)
        await asyncio.wait_for(asyncio.wrap_future(is_free), BLOCKED_AFTER_S)
    except TimeoutError:
        raise ApiError(BLOCKED) from None
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(complete(), session.loop))


@functools.cache
def shared_server() -> Server:
    return Server()
