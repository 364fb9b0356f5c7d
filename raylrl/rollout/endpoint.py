"""The object that `ctx.model(name).endpoint()` returns: it serves a model to one attempt of a user's own agent.

The agent calls OpenAI's chat API over HTTP (`openai_server.py`). Each call is sampled and recorded as one turn. If a
call's messages begin with an earlier call's request and answer, it "extends" that call, and its prompt continues from
that call's exact tokens. All of the turns together are one trajectory, which the task scores.

An "episode" is one run of the task on one row, and may hold several attempts. A "policy" is a model that is trained.
"""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from raylrl.config.models import Sampling
from raylrl.conversation.answers import OPENING_TAG, split_reasoning
from raylrl.conversation.types import Message
from raylrl.errors import ContextOverflow, ModelFailure, PromptTooLong, UsageError
from raylrl.records import UNAPPLIED_COUNTER_PREFIX, Reply
from raylrl.rollout.cutting import cut_to_fit
from raylrl.rollout.openai_api import ADVICE_BY_UNSERVED_FIELD, ApiError, ChatRequest, JsonObject, completion_body
from raylrl.rollout.openai_server import EndpointSession, shared_server
from raylrl.rollout.sampler import Sampler
from raylrl.rollout.tool_loop import as_assistant_message

ATTEMPTS_GROUP = "endpoint"  # All of an episode's attempts are in this one group, and so share a baseline.


class MessageKey(NamedTuple):
    """The parts of a message by which it is recognised when an agent sends it back in a later call.

    Whole messages cannot be compared, as clients trim the text, and rewrite a tool call's id and JSON.
    """

    role: str
    trimmed_content: str
    called_functions: list[JsonObject]
    offered_tools: Any
    template_variables: Any


@dataclass(frozen=True)
class RecordedCall:
    """One call of the agent that has been answered."""

    reply: Reply
    keys: list[MessageKey] | None
    """The keys of the call's messages, and then of its answer.

    None if a stop string hid some of the sampled tokens from the agent. No later call can then extend this one.
    """


class OpenEndpoint:
    """An async context manager that implements `raylrl.tasks.api.Endpoint`."""

    def __init__(self, sampler: Sampler, trajectory_id: str) -> None:
        self.model = sampler.name
        self._sampler = sampler
        self._episode = sampler.episode
        self._chat = sampler.chat  # The model's tokenizer and chat template.
        self._trajectory_id = trajectory_id
        self._is_open = False
        self._calls: list[RecordedCall] = []
        self._tasks_in_progress: set[asyncio.Task[Any]] = set()
        self._internal_error: Exception | None = None
        """An error in answering a call that was not the agent's fault, such as an engine's."""
        self._unresolved_overflow: PromptTooLong | None = None
        """Set when a call's prompt does not fit the context, and cleared when a later call is answered."""

    async def __aenter__(self) -> Self:
        self._server = shared_server()
        self._is_open = True
        self.base_url = self._server.base_url
        session = EndpointSession(model=self.model, complete=self._complete, loop=asyncio.get_running_loop())
        self.api_key = self._server.register(session)  # The server sends each request with this key to `_complete`.
        return self

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Closes the endpoint. If raylrl failed to answer a call, that error is raised even if the agent caught it."""
        self._server.revoke(self.api_key)
        self._is_open = False
        for task in self._tasks_in_progress:
            task.cancel()
        if error is not None and not isinstance(error, Exception):  # A cancellation or an interrupt must pass.
            return
        if self._internal_error:
            raise self._internal_error from None
        if error is not None and self._unresolved_overflow:
            # `ContextOverflow` blames the model's own turns for filling the context. If no call was answered, the
            # first prompt was already too long. The model is not to blame, and `ModelFailure` leaves the episode
            # unscored.
            failure_type = ContextOverflow if self._calls else ModelFailure
            raise failure_type(f"the agent gave up, as {self._unresolved_overflow}", kind="too_long") from None

    @property
    def reply(self) -> Reply:
        """The last call's reply, with all other calls as its `earlier` turns. Read it after the `async with` block."""
        if self._is_open:
            raise ValueError("read an endpoint's reply after its `async with` block")
        if not self._calls:
            if self._unresolved_overflow:
                raise self._unresolved_overflow
            raise ValueError("the agent made no call to the endpoint; give it base_url and api_key")
        turns = [call.reply for call in self._calls]
        last_turn = turns[-1]
        last_turn.earlier = turns[:-1]
        last_turn.group = ATTEMPTS_GROUP
        last_turn.metrics["turns"] = len(turns)
        if self._unresolved_overflow:
            last_turn.ending = "context"
        elif last_turn.truncated:
            last_turn.ending = "length"
        else:
            last_turn.ending = "answered"
        return last_turn

    async def _complete(self, request: ChatRequest) -> JsonObject:
        """Returns the response's body for one call of the agent. Any error is raised as an `ApiError` for the agent."""
        if not self._is_open:
            raise ApiError("This endpoint has closed.", status=401, code="invalid_api_key")
        task = asyncio.create_task(self._answer(request))
        self._tasks_in_progress.add(task)
        task.add_done_callback(self._tasks_in_progress.discard)
        try:
            return await task
        except ApiError:
            raise
        except PromptTooLong as error:
            return self._handle_overflow(error)
        except Exception as error:
            self._internal_error = error
            raise ApiError(str(error), status=500, code="server_error") from None

    def _handle_overflow(self, error: PromptTooLong) -> JsonObject:
        """Raises OpenAI's error for a prompt that is too long, or returns an empty answer in its place.

        If the agent lets that error escape, the task is run on the row again, with `truncates_on_overflow` set. In that
        second run the agent gets the empty answer, so that it ends normally. If the agent goes on and overflows
        again, it gets the error after all, as it might otherwise never end.
        """
        is_repeated = self._unresolved_overflow is not None
        self._unresolved_overflow = error
        if self._episode.truncates_on_overflow and self._calls and not is_repeated:
            empty_message = {"role": "assistant", "content": ""}
            return completion_body(
                self.model,
                empty_message,
                finish_reason="length",
                prompt_tokens=self._chat.max_length,
                completion_tokens=0,
            )
        raise ApiError(f"{error}.", code="context_length_exceeded") from None

    async def _answer(self, request: ChatRequest) -> JsonObject:
        """Samples one turn for the request, records it, and returns the response's body."""
        self._refuse_unsupported(request)
        # Any tools become a first message with the role "tools". A policy's prompt also gets the run's system prompt.
        messages = self._sampler.prompt_for_model(request.conversation())
        keys = [_key_of(message) for message in messages]
        parent = self._call_extended_by(keys)
        max_tokens = request.max_completion_tokens or request.max_tokens
        sampling = self._sampling_for(request)
        # The request's limit on tokens applies only if it is below the run's.
        prompt_room = self._chat.max_length - sampling.with_token_limit(max_tokens).max_tokens
        try:
            prompt, prompt_ids = self._build_prompt(messages, parent, prompt_room)
        except PromptTooLong:  # This is a ValueError too, but is not a malformed request.
            raise
        except ValueError as error:
            raise ApiError(f"{error}.") from None

        reply = await self._sampler.sample_one_turn(
            prompt, prompt_ids, sampling, max_tokens=max_tokens, dialogue_id=self._trajectory_id, stop=request.stops
        )
        reply.id = f"{self._trajectory_id}/{len(self._calls)}"
        reply.parent = parent.reply.id if parent else None
        self._unresolved_overflow = None

        message = self._message_for_agent(reply, request)
        is_cut_at_stop_string = reply.text != self._chat.decode(reply.token_ids)
        self._calls.append(RecordedCall(reply, keys=None if is_cut_at_stop_string else [*keys, _key_of(message)]))
        return completion_body(
            self.model,
            message,
            reply.finish_reason,
            prompt_tokens=len(prompt_ids),
            completion_tokens=len(reply.token_ids),
        )

    def _sampling_for(self, request: ChatRequest) -> Sampling:
        """Returns the run's sampling settings. Only in an evaluation do the request's temperature and top_p apply.

        Each field of the request that has no effect is counted, so that the run can name it to the user.
        """
        changes = {}
        if self._episode.is_eval:
            changes = request.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        sampling = self._sampler.sampling_with(changes)
        for field in request.unapplied_fields(sampling.model_dump()):
            self._episode.counts[UNAPPLIED_COUNTER_PREFIX + field] += 1
        return sampling

    def _refuse_unsupported(self, request: ChatRequest) -> None:
        """Raises if the request needs a feature or a model that this endpoint lacks.

        The error stops the run. If it only went to the agent, the agent might swallow it, and the run would then train
        on something other than the user meant.
        """
        field = request.unserved_field()
        if field:
            advice = ADVICE_BY_UNSERVED_FIELD[field]
            raise UsageError(f"The agent sent `{field}`, which the endpoint does not serve. {advice}")
        # A name that the run does not know, such as "gpt-4o", is taken for this model.
        settings = self._episode.settings
        asked_model = request.model or ""
        if not settings.has_model(asked_model):
            return
        if settings.resolve_alias(asked_model) != settings.resolve_alias(self.model):
            raise UsageError(
                f'The agent asked the endpoint of {self.model} for the model "{asked_model}". '
                f'Open ctx.model("{asked_model}").endpoint() for those calls'
            )

    def _call_extended_by(self, keys: list[MessageKey]) -> RecordedCall | None:
        """Returns the earlier call that a request with these message `keys` extends, or None.

        A request extends a call if it begins with that call's messages and answer, and then has further messages. If
        several calls match, the longest is returned, and among equally long ones the latest.
        """
        parent = None
        parent_length = 0
        for call in self._calls:
            if not call.keys:
                continue
            length = len(call.keys)
            if parent_length <= length < len(keys) and keys[:length] == call.keys:
                parent = call
                parent_length = length
        return parent

    def _build_prompt(
        self, messages: list[Message], parent: RecordedCall | None, prompt_room: int
    ) -> tuple[list[Message], list[int]]:
        """Returns the messages as the model sees them, and their ids. Tools' results are cut to fit `prompt_room`."""
        counts = self._episode.counts  # `cut_to_fit` counts the messages that it cuts in here.
        if parent is None:
            return cut_to_fit(messages, self._chat.encode_prompt, prompt_room, counts)
        parent_prompt = parent.reply.prompt
        parent_answer, *new_messages = messages[len(parent_prompt) :]
        # The prompt's ids are the parent's prompt and sampled tokens as they were, and then the new messages.
        encode_after_parent = partial(self._sampler.next_prompt_ids, parent.reply)
        new_messages, prompt_ids = cut_to_fit(new_messages, encode_after_parent, prompt_room, counts)
        return [*parent_prompt, parent_answer, *new_messages], prompt_ids

    def _message_for_agent(self, reply: Reply, request: ChatRequest) -> Message:
        """Returns the reply as an assistant's message, with its reasoning and any tool calls apart from its content."""
        if request.wants_tool_calls and not reply.truncated:
            parsed = self._sampler.read_calls(reply)
            if parsed.calls:
                if request.parallel_tool_calls is False:  # vLLM's server also keeps only the first call.
                    parsed = replace(parsed, calls=parsed.calls[:1])
                message = as_assistant_message(reply, parsed)
                for stop in request.stops:
                    message["content"] = message["content"].partition(stop)[0]
                return _with_reasoning(message, parsed.thinking) if parsed.thinking else message

        reasonings, answer = split_reasoning(reply.text, reply.starts_in_reasoning)
        if not reasonings:  # The reply has no <think> block.
            return {"role": "assistant", "content": answer}
        return _with_reasoning({"role": "assistant", "content": answer.lstrip()}, "\n".join(reasonings))


def _with_reasoning(message: Message, reasoning: str) -> Message:
    """Returns the message with the reasoning, less its opening <think> tag, in the field "reasoning_content"."""
    return message | {"reasoning_content": reasoning.removeprefix(OPENING_TAG).strip()}


def _key_of(message: Message) -> MessageKey:
    return MessageKey(
        role=message["role"],
        trimmed_content=message["content"].strip(),
        called_functions=[call["function"] for call in message.get("tool_calls", [])],
        offered_tools=message.get("tools"),
        template_variables=message.get("chat_template_kwargs"),
    )
