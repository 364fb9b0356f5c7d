"""Builds the body of a request to one OpenAI-compatible server, leaving out what that server does not take.

Servers differ in which fields they accept, and a model's name tells too little. So every field is sent at first, and a
field that the server refuses is remembered, and left out or replaced from then on.

A query's `pattern` is a regular expression for constrained decoding. Its `verdict_format` describes the answer that a
judge must give. The setting `extra_body` holds fields that the user wants in every request.
"""

import re
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.conversation.types import Message
from raylrl.messages import with_system_merged_into_user
from raylrl.records import ChatQuery

MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
# OpenAI's API lacks these fields, and vLLM and SGLang take them. They are sent only if the user has set them.
NONSTANDARD_FIELDS = ("min_tokens", "top_k", "repetition_penalty", "chat_template_kwargs")
# The fields that a request can do without, if the server refuses them.
OPTIONAL_FIELDS = ("temperature", "top_p", "n", "response_format", "structured_outputs", *NONSTANDARD_FIELDS)
SYSTEM_MESSAGE = "system"  # Among the refused fields, this stands for a message with the role "system".

# Words by which an error says that a field is not accepted at all.
REFUSAL_WORDS = re.compile(
    r"support|unrecogni[sz]ed|unknown|unexpected|unavailable|deprecated"
    r"|not (permitted|allowed|enabled)|must be|only one",
    re.IGNORECASE,
)
# Words by which an error says that two fields exclude each other.
MUTUAL_EXCLUSION_WORDS = re.compile(r"both|together", re.IGNORECASE)
# How an error names a field, for the fields that are not simply looked for as a word.
MENTION_PATTERN_BY_FIELD = {
    "max_tokens": r"max_completion_tokens",  # The error must name the field that is wanted in its place.
    # This is the word n, but not the n of an escaped newline. Gemini calls the answers "candidates".
    "n": r"(?<![\w\\'])n\b|'n'|candidate",
    "response_format": r"response_format|json_schema",
    SYSTEM_MESSAGE: r"\bsystem\b",
}
# What happens when the server refuses a field, in words for the user. Any other refused field is just left out.
CONSEQUENCE_BY_FIELD = {
    "max_tokens": "max_completion_tokens is sent in its place",
    "n": "each answer is a call of its own",
    SYSTEM_MESSAGE: "the system message goes at the start of the user's",
}


class Dialect:
    """What has been learned about the fields that one server takes."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.refused_fields: set[str] = set()
        """The names of the fields that the server does not take."""
        self.is_vllm = False

    @property
    def supports_regex(self) -> bool:
        """Whether the server can constrain an answer to match a regular expression."""
        if "structured_outputs" in self.refused_fields:
            return False
        choice = self._settings.structured_output
        return choice == "regex" or (choice == "auto" and self.is_vllm)

    def request_body(self, query: ChatQuery, n: int) -> dict[str, Any]:
        """Returns the body of a request for `n` answers, without its field "model"."""
        fields = self._sampling_fields(query)
        if n > 1:
            fields["n"] = n
        # A conversation carries its own variables for the chat template in its first message.
        template_variables = self._settings.chat_template_kwargs | query.messages[0].get("chat_template_kwargs", {})
        if template_variables:
            fields["chat_template_kwargs"] = template_variables
        fields |= self._answer_format_fields(query)

        accepted_fields = {name: value for name, value in fields.items() if name not in self.refused_fields}
        body = {"messages": self._messages(query)} | accepted_fields | self._settings.extra_body
        # The user can remove a field by setting it to null in `extra_body`.
        return {name: value for name, value in body.items() if value is not None}

    def record_refused_fields(self, sent: dict[str, Any], message: str, parameter: str | None) -> bool:
        """Notes the fields that the server has refused, and returns whether there were any.

        `sent` is the body of a request that the server called bad, `message` is the server's error, and `parameter` is
        the error's `param`, which may name a field. A field that the user set in `extra_body` is never given up.
        """
        # An error about `n` counts however it is worded. Any other may be about a bad value, and not the field itself.
        if parameter != "n" and not REFUSAL_WORDS.search(message):
            return False
        candidate_fields = [
            name for name in ("max_tokens", *OPTIONAL_FIELDS) if name in sent and name not in self._settings.extra_body
        ]
        if sent["messages"][0]["role"] == "system":
            candidate_fields.append(SYSTEM_MESSAGE)

        newly_refused = set()
        for name in candidate_fields:
            mention = MENTION_PATTERN_BY_FIELD.get(name, rf"\b{name}\b")
            is_named_as_parameter = name == parameter and name in OPTIONAL_FIELDS
            if is_named_as_parameter or re.search(mention, message, re.IGNORECASE):
                newly_refused.add(name)
        if {"temperature", "top_p"} <= newly_refused and MUTUAL_EXCLUSION_WORDS.search(message):
            newly_refused.remove("temperature")  # The server takes either, and the temperature is the one to keep.
        self.refused_fields |= newly_refused
        return bool(newly_refused)

    def describe_refused_fields(self) -> list[str]:
        """Returns a clause for each refused field, to go after the model's name in a message."""
        notes = []
        for name in sorted(self.refused_fields):
            consequence = CONSEQUENCE_BY_FIELD.get(name, "it is left out")
            notes.append(f'does not take "{name}", so {consequence}')
        return notes

    def _sampling_fields(self, query: ChatQuery) -> dict[str, Any]:
        sampling = query.sampling
        limit_field = "max_completion_tokens" if "max_tokens" in self.refused_fields else "max_tokens"
        fields: dict[str, Any] = {limit_field: sampling.max_tokens}
        # What the user set is sent even if it equals our default, since the server's own default may differ.
        fields |= sampling.model_dump(exclude={"max_tokens"}, exclude_unset=True)
        if self.is_vllm:  # vLLM would otherwise fill these in from the checkpoint's own defaults.
            fields |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        return fields

    def _messages(self, query: ChatQuery) -> list[Message]:
        """Returns the query's messages with only the fields that the API knows. A data set may add others."""
        messages = []
        for message in query.messages:
            messages.append({field: message[field] for field in MESSAGE_FIELDS if field in message})
        return with_system_merged_into_user(messages) if SYSTEM_MESSAGE in self.refused_fields else messages

    def _answer_format_fields(self, query: ChatQuery) -> dict[str, Any]:
        """Returns the fields that constrain the answer to the query's pattern, or else to its verdict's JSON schema."""
        if query.pattern and self.supports_regex:  # A pattern is preferred, as it can also bound the answer's length.
            return {"structured_outputs": {"regex": query.pattern}}
        if self._settings.structured_output == "none" or not query.verdict_format:
            return {}
        schema = query.verdict_format.schema()
        if not schema:
            return {}
        json_schema = {"name": "verdict", "strict": True, "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": json_schema}}
