"""What one server takes in a request. It is learned from the server's own refusals, as model names tell too little."""

import re
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.conversation.types import Message
from raylrl.messages import without_system
from raylrl.records import ChatQuery

MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
# These are sent only if they are set. vLLM and SGLang take them.
NOT_IN_OPENAI_API = ("min_tokens", "top_k", "repetition_penalty", "chat_template_kwargs")
OPTIONAL = ("temperature", "top_p", "n", "response_format", "structured_outputs", *NOT_IN_OPENAI_API)
REFUSES = re.compile(
    r"support|unrecogni[sz]ed|unknown|unexpected|unavailable|deprecated"
    r"|not (permitted|allowed|enabled)|must be|only one",
    re.IGNORECASE,
)
ONE_OF_TWO = re.compile(r"both|together", re.IGNORECASE)
MENTIONS = {
    "max_tokens": r"max_completion_tokens",
    "n": r"(?<![\w\\'])n\b|'n'|candidate",
    "response_format": r"response_format|json_schema",
    "system": r"\bsystem\b",
}
CONSEQUENCES = {
    "max_tokens": "max_completion_tokens is sent in its place",
    "n": "each answer is a call of its own",
    "system": "the system message goes at the start of the user's",
}


class Dialect:
    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.refused: set[str] = set()
        self.is_vllm = False

    @property
    def takes_patterns(self) -> bool:
        choice = self._settings.structured_output
        return (choice == "regex" or (choice == "auto" and self.is_vllm)) and "structured_outputs" not in self.refused

    def body(self, query: ChatQuery, n: int) -> dict[str, Any]:
        """The request, less its model."""
        sampling = query.sampling
        limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
        fields: dict[str, Any] = {limit: sampling.max_tokens}
        # What the user set is sent even if it equals our default, since the server's own default may differ.
        fields |= sampling.model_dump(exclude={"max_tokens"}, exclude_unset=True)
        if self.is_vllm:  # It would fill these in from the checkpoint's own defaults.
            fields |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        if n > 1:
            fields["n"] = n
        if variables := self._settings.chat_template_kwargs | query.messages[0].get("chat_template_kwargs", {}):
            fields["chat_template_kwargs"] = variables
        fields |= self._structure(query)
        body = {name: value for name, value in fields.items() if name not in self.refused}
        body = {"messages": self._messages(query)} | body | self._settings.extra_body
        return {name: value for name, value in body.items() if value is not None}

    def learn(self, sent: dict[str, Any], message: str, parameter: str | None) -> bool:
        """Learns from a request that the server refused as bad. Returns whether the next one will differ."""
        if parameter != "n" and not REFUSES.search(message):
            return False
        names = [it for it in ("max_tokens", *OPTIONAL) if it in sent and it not in self._settings.extra_body]
        names += ["system"] if sent["messages"][0]["role"] == "system" else []
        named = {it for it in names if re.search(MENTIONS.get(it, rf"\b{it}\b"), message, re.IGNORECASE)}
        named |= {parameter} if parameter in names and parameter in OPTIONAL else set()
        if {"temperature", "top_p"} <= named and ONE_OF_TWO.search(message):
            named.remove("temperature")
        self.refused |= named
        return bool(named)

    def notes(self) -> list[str]:
        return [f'does not take "{it}", so {CONSEQUENCES.get(it, "it is left out")}' for it in sorted(self.refused)]

    def _messages(self, query: ChatQuery) -> list[Message]:
        """A row's further fields, such as a turn's weight, are no part of the API."""
        messages = []
        for message in query.messages:
            messages.append({field: message[field] for field in MESSAGE_FIELDS if field in message})
        return without_system(messages) if "system" in self.refused else messages

    def _structure(self, query: ChatQuery) -> dict[str, Any]:
        if query.pattern and self.takes_patterns:
            return {"structured_outputs": {"regex": query.pattern}}  # It can bound the length, unlike a schema.
        if (
            self._settings.structured_output != "none"
            and query.verdict_format
            and (schema := query.verdict_format.schema())
        ):
            described = {"name": "verdict", "strict": True, "schema": schema}
            return {"response_format": {"type": "json_schema", "json_schema": described}}
        return {}
