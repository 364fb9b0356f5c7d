"""OpenAI's chat completions: what a request asks for, and an answer as a body or as a stream."""

import json
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt, ValidationError

from raylrl.messages import Message, as_messages, joined_parts

Json = dict[str, Any]


class Refusal(Exception):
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


class ChatRequest(BaseModel):
    """Other fields are ignored. The run's own sampling applies, but for `temperature` and `top_p` in evaluation."""

    messages: list[Json]
    tools: list[ToolOffer] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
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
            raise Refusal(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}.") from None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def conversation(self) -> list[Message]:
        try:
            # Parts go on lines of their own, as under vLLM's server.
            turns = as_messages([it | {"content": joined_parts(it.get("content") or "", "\n")} for it in self.messages])
        except ValueError as error:
            raise Refusal(f"{error}.") from None
        if (wanted := self.response_format or {}).get("type", "text") != "text":
            # Asked for, and not enforced: the learner would not apply the same mask.
            described = wanted.get("json_schema")
            schema = described.get("schema") if isinstance(described, dict) else None
            turns[0]["content"] += f"\n\nAnswer in JSON{f', by this schema: {json.dumps(schema)}' if schema else '.'}"
        blank = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        functions = (blank | it.function.model_dump(exclude_none=True) for it in self.tools or [])
        schemas = [{"type": "function", "function": it} for it in functions]
        return [{"role": "tools", "content": "", "tools": schemas}, *turns] if schemas else turns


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
