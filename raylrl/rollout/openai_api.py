"""The requests, responses and errors of OpenAI's chat completions API, as far as raylrl supports them.

A user's own agent calls this API to sample from a model that is being trained. The "endpoint" is the object that
answers the calls of one run of such an agent (`endpoint.py`). `openai_server.py` carries the requests over HTTP.

A field of a request is "unserved" if the endpoint refuses it, and "unapplied" if the endpoint ignores it.
"""

import json
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, TypeAdapter, ValidationError

from raylrl.conversation.types import Message
from raylrl.messages import as_messages, join_text_parts

JsonObject = dict[str, Any]

# OpenAI's or vLLM's server accepts these fields, and they change the prompt or the form of the answer. The endpoint
# does not implement them, so it refuses them, with this advice on what to do instead.
ADVICE_BY_UNSERVED_FIELD = {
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
# These fields are only for a provider's own records, and nobody expects them to change the answer.
BOOKKEEPING_FIELDS = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")


class ApiError(Exception):
    """An error for the agent. The server sends it as a response with this HTTP `status` and this `body`."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status = status
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": error_type, "param": None, "code": code}}


class Function(BaseModel):
    """The name, description and JSON schema of a function that the model may call."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Tool(BaseModel):
    """An entry of a request's `tools`. A `tool_choice` that names one function has the same form."""

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(BaseModel):
    """The tools that the model may call. With the mode "required" it must call one, and with "auto" it need not."""

    mode: Literal["auto", "required"] = "required"
    tools: list[Tool]


class AllowedToolsChoice(BaseModel):
    """A `tool_choice` that narrows the tools which the model may call."""

    allowed_tools: AllowedTools


# Parses a `tool_choice` that is an object, and not a word such as "auto".
TOOL_CHOICE_PARSER: TypeAdapter[Tool | AllowedToolsChoice] = TypeAdapter(Tool | AllowedToolsChoice)


class ChatRequest(BaseModel):
    """The body of a POST to /v1/chat/completions. Any field that is not listed here is kept in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[JsonObject]
    tools: list[Tool] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    response_format: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None  # Each call is recorded as one turn, so it can have only one choice.
    stream: bool | None = None
    stream_options: JsonObject | None = None

    @staticmethod
    def read(body: bytes) -> "ChatRequest":
        """Parses a request's body. Raises an `ApiError` that names the first field which is invalid."""
        try:
            return ChatRequest.model_validate_json(body)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(str(part) for part in first_error["loc"])  # For example, "tools.0.function".
            raise ApiError(f"{field_path or 'The body'}: {first_error['msg']}.") from None

    @property
    def stops(self) -> list[str]:
        """The request's stop strings, without any empty one."""
        if self.stop is None:
            return []
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]

    @property
    def wants_tool_calls(self) -> bool:
        """Whether tool calls in the model's text should be parsed, and returned as `tool_calls`."""
        return bool(self.tools) and self.tool_choice != "none"

    def unserved_field(self) -> str | None:
        """Returns the name of a field in this request that the endpoint must refuse, or None."""
        for name, value in (self.model_extra or {}).items():
            if name in ADVICE_BY_UNSERVED_FIELD and value:
                return name
        return None

    def unapplied_fields(self, sampling: JsonObject) -> list[str]:
        """Returns the names of the request's fields that ask for something which the call will not do.

        `sampling` has the sampling settings that the call really uses, by name. For example, a request's
        `temperature=0` is unapplied if the run samples at temperature 1.
        """
        sent_fields = {"temperature": self.temperature, "top_p": self.top_p} | (self.model_extra or {})
        names = []
        for name, value in sent_fields.items():
            if value is None or name in BOOKKEEPING_FIELDS:
                continue
            if name in sampling:
                if value != sampling[name]:
                    names.append(name)
            elif value or name == "seed":
                # A value such as `frequency_penalty=0` or `logprobs=false` asks for nothing. But `seed=0` is a seed.
                names.append(name)
        return names

    def conversation(self) -> list[Message]:
        """Returns the request as the messages of a prompt.

        `response_format` and `tool_choice` become instructions at the end of the first message. They are not enforced
        by constrained decoding. That would mask some tokens in sampling, and the learner, which computes log-probs
        over all tokens, would then disagree with the sampler.

        raylrl keeps all inputs of the chat template within the messages. So the tools go into a new first message
        with the role "tools", and the template's variables go into the first message's "chat_template_kwargs".
        """
        messages = self._parsed_messages()
        for instruction in (self._format_instruction(), self._tool_instruction()):
            if instruction:
                messages[0]["content"] += f"\n\n{instruction}"
        if self.tools:
            schemas = [_schema_with_defaults(tool) for tool in self.tools]
            messages.insert(0, {"role": "tools", "content": "", "tools": schemas})

        template_variables: JsonObject = {}
        if self.reasoning_effort:
            template_variables["reasoning_effort"] = self.reasoning_effort
        template_variables |= self.chat_template_kwargs or {}
        if template_variables:
            messages[0]["chat_template_kwargs"] = template_variables
        return messages

    def _parsed_messages(self) -> list[Message]:
        """Returns the messages in raylrl's form, with each content as one string. Raises if any is invalid."""
        try:
            text_messages = []
            for message in self.messages:
                # A content may be a list of text parts. They are joined with newlines, as vLLM's server joins them.
                text = join_text_parts(message.get("content") or "", separator="\n")
                text_messages.append(message | {"content": text})
            return as_messages(text_messages)  # This checks the messages, and raises ValueError for a bad one.
        except ValueError as error:
            raise ApiError(f"{error}.") from None

    def _format_instruction(self) -> str | None:
        """Returns what `response_format` demands, in words for the model, or None if plain text will do."""
        response_format = self.response_format or {}
        if response_format.get("type", "text") == "text":
            return None
        json_schema = response_format.get("json_schema")
        schema = json_schema.get("schema") if isinstance(json_schema, dict) else None
        if schema:
            return f"Answer in JSON, by this schema: {json.dumps(schema)}"
        return "Answer in JSON."

    def _tool_instruction(self) -> str | None:
        """Returns what `tool_choice` demands, in words for the model, or None if the model is free to choose."""
        if not self.tools or self.tool_choice in (None, "auto", "none"):
            return None
        if self.tool_choice in ("required", "any"):  # "any" is taken as another word for "required".
            return "Answer with a call to one of the tools."
        try:
            choice = TOOL_CHOICE_PARSER.validate_python(self.tool_choice)
        except ValidationError:
            raise ApiError('tool_choice: expected "auto", "none", "required" or a named function.') from None
        if isinstance(choice, AllowedToolsChoice):
            allowed = choice.allowed_tools
        else:  # The choice names one function, which the model must call.
            allowed = AllowedTools(mode="required", tools=[choice])
        allowed_names = [tool.function.name for tool in allowed.tools]
        unknown_names = set(allowed_names) - {tool.function.name for tool in self.tools}
        if unknown_names:
            first_unknown_name = min(unknown_names)  # A set has no order, so the first in the alphabet is shown.
            raise ApiError(f"tool_choice names {first_unknown_name}, which is not among the tools.")
        if allowed.mode == "auto":
            return f"Call no tool but {' or '.join(allowed_names)}."
        return f"Answer with a call to the tool {' or '.join(allowed_names)}."


def _schema_with_defaults(tool: Tool) -> JsonObject:
    """Returns the tool's schema for a chat template, with an empty value for each field that the agent left out."""
    defaults = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": defaults | tool.function.model_dump(exclude_none=True)}


def completion_body(
    model: str, message: Message, finish_reason: str, *, prompt_tokens: int, completion_tokens: int
) -> JsonObject:
    """Returns the body of a response that has one choice, the assistant's `message`."""
    if message.get("tool_calls"):
        calls = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        # In OpenAI's API, a message that has tool calls and no text has the content null.
        message = message | {"content": message["content"] or None, "tool_calls": calls}
        finish_reason = "tool_calls"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def _with_arguments_as_text(call: JsonObject) -> JsonObject:
    """Returns the tool call with its arguments as a string of JSON, as the API has them."""
    function = call["function"]
    arguments_text = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments_text}}


def as_event_stream(body: JsonObject, request: ChatRequest) -> str:
    """Returns a response's body as server-sent events, for `stream=true`. The whole message is in the first chunk."""
    header = {"id": body["id"], "created": body["created"], "model": body["model"], "object": "chat.completion.chunk"}
    (choice,) = body["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    chunks = [
        header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        header | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if request.stream_options and request.stream_options.get("include_usage"):
        chunks.append(header | {"choices": [], "usage": body["usage"]})
    events = [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]
    return "".join(events) + "data: [DONE]\n\n"
