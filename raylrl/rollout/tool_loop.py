"""Runs one trajectory with tools: the model calls, and the tools answer, until the model answers or reaches a limit.

A trajectory is a conversation of several turns that is rewarded as a whole. The reply of its latest turn represents it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from raylrl.config.models import Sampling
from raylrl.conversation.types import Message, tool_call
from raylrl.errors import PromptTooLong
from raylrl.messages import split_prefill
from raylrl.models.tool_calls import Parsed
from raylrl.records import Reply, digest
from raylrl.rollout.cutting import cut_to_fit
from raylrl.rollout.sampler import Sampler
from raylrl.tasks.tools import CallFault, Result, Toolbox

ANSWER_SHARE = 0.25  # Of the tokens that a trajectory has left, tools' results leave this share for the next turn.
CALL_ID_LENGTH = 9  # The strictest chat template takes exactly nine letters and digits as a tool call's id.


@dataclass(frozen=True)
class TurnLimits:
    turns: int
    tokens: int | None
    """The budget for all that follows the first prompt: the model's turns and the tools' results."""
    tool_timeout_s: float


def length_limit(reply: Reply, max_total_tokens: int | None) -> int | None:
    """Returns how many tokens the reply's trajectory may have with its first prompt, or None if it has no budget."""
    if not max_total_tokens:
        return None
    return len(reply.turns[0].prompt_ids) + max_total_tokens


async def run_tool_loop(reply: Reply, model: Sampler, tools: Toolbox, limits: TurnLimits) -> Reply:
    """Continues a trajectory from its first turn, `reply`. Returns its last turn, with its `ending` and metrics."""
    assert reply.sampling is not None
    sampling = reply.sampling
    max_length = length_limit(reply, limits.tokens)
    call_count = 0
    error_count = 0
    while not reply.ending:
        parsed = model.read_calls(reply)
        reply.ending = _ending_of(reply, parsed, limits.turns, max_length)
        if reply.ending:
            break

        reply_message = as_assistant_message(reply, parsed)
        if parsed.fault:
            # The user reports a call that cannot be read, as some templates refuse a tool's message after no call.
            results: list[Message] = [
                {"role": "user", "content": f"Error: your tool call cannot be read: {parsed.fault}"}
            ]
            error_count += 1
        else:
            results, failed_count = await _run_calls(reply_message, tools, limits.tool_timeout_s)
            error_count += failed_count
        call_count += len(results)

        try:
            turn = await next_turn(model, reply, reply_message, results, sampling, max_length)
        except PromptTooLong:
            reply.ending = "context"
            break
        if turn is None:
            reply.ending = "tokens"
        else:
            reply = turn
    reply.metrics |= {"turns": len(reply.turns), "tool_calls": call_count, "tool_errors": error_count}
    return reply


def _ending_of(reply: Reply, parsed: Parsed, max_turns: int, max_length: int | None) -> str | None:
    """Returns why the trajectory ends with this turn, or None if the turn's tool calls should be answered."""
    if reply.truncated:
        has_spent_budget = max_length is not None and len(reply.prompt_ids) + len(reply.token_ids) >= max_length
        return "tokens" if has_spent_budget else "length"
    if not parsed.calls and not parsed.fault:
        return "answered"
    if len(reply.turns) >= max_turns:
        return "turns"
    return None


async def next_turn(
    model: Sampler,
    reply: Reply,
    reply_message: Message,
    results: list[Message],
    sampling: Sampling,
    max_length: int | None,
    roles_to_cut: Collection[str] = ("tool",),
) -> Reply | None:
    """Samples and returns the turn that follows `reply` and then `results`, which are cut if they do not fit.

    `reply_message` is the reply as a message. `max_length` is the most tokens that the trajectory may have, with its
    first prompt. Returns None if the next turn's prompt would already reach that length.
    """
    prompt_room = _room_for_prompt(model, reply, sampling, max_length)
    encode_after_reply = partial(model.ids_after, reply)
    results, prompt_ids = cut_to_fit(results, encode_after_reply, prompt_room, model.episode.counts, roles_to_cut)
    tokens_left = None
    if max_length:
        tokens_left = max_length - len(prompt_ids)
        if tokens_left <= 0:
            return None
    earlier_messages, _ = split_prefill(reply.prompt)
    prompt = [*earlier_messages, reply_message, *results]
    turn = await model.one_turn(prompt, prompt_ids, sampling, max_tokens=tokens_left, salt=reply.id)
    return model.episode.add_turn(reply, turn)


def _room_for_prompt(model: Sampler, reply: Reply, sampling: Sampling, max_length: int | None) -> int:
    """Returns how many tokens the next turn's prompt may have, so that the model still has room to answer."""
    room_in_context = model.chat.max_length - sampling.max_tokens
    if not max_length:
        return room_in_context
    tokens_left = max_length - len(reply.prompt_ids) - len(reply.token_ids)
    tokens_for_answer = min(sampling.max_tokens, int(tokens_left * ANSWER_SHARE))
    room_in_budget = max_length - max(tokens_for_answer, 1)
    if max_length <= model.chat.max_length:
        # A budget that ends within the context also caps the next turn, which then always fits the context.
        return room_in_budget
    return min(room_in_context, room_in_budget)


def as_assistant_message(reply: Reply, parsed: Parsed) -> Message:
    """Returns the reply as a message in OpenAI's form, with the tool calls that were `parsed` from it."""
    if not parsed.calls:
        return {"role": "assistant", "content": reply.prefill + reply.text}
    calls = []
    for index, (name, arguments) in enumerate(parsed.calls):
        call_id = digest([reply.prompt_ids, reply.token_ids, reply.id, index])[:CALL_ID_LENGTH]
        calls.append(tool_call(name, arguments, call_id))
    return {"role": "assistant", "content": parsed.content, "tool_calls": calls}


async def _run_calls(reply_message: Message, tools: Toolbox, timeout_s: float) -> tuple[list[Message], int]:
    """Runs the message's tool calls. Returns a message with each result, and how many of the calls failed.

    The calls run in their order, as one may need what another did.
    """
    results = []
    failed_count = 0
    for call in reply_message["tool_calls"]:
        name = call["function"]["name"]
        try:
            result = await tools.call(name, call["function"]["arguments"], timeout_s)
        except CallFault as error:
            result = Result.of_fault(error)
            failed_count += 1
        # A `Result` is a string. This replaces any lone surrogate in it, which no tokenizer accepts.
        content = result.encode(errors="replace").decode()
        message: Message = {"role": "tool", "content": content, "name": name, "tool_call_id": call["id"]}
        if result.returned != result:  # Reward functions in TRL's style are shown this value in place of the text.
            message["returned"] = result.returned
        results.append(message)
    return results, failed_count
