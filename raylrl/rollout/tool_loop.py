"""One trajectory with tools: the model calls, the tools answer, until it gives an answer or reaches a limit."""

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

ANSWER_SHARE = 0.25  # Of the tokens that a trajectory has left, results leave this much for the next turn.


@dataclass(frozen=True)
class TurnLimits:
    turns: int
    tokens: int | None
    """For all after the prompt: the model's turns and the tools' results."""
    tool_timeout_s: float


async def run_tool_loop(reply: Reply, model: Sampler, tools: Toolbox, limits: TurnLimits) -> Reply:
    """Returns the last turn, with its `ending`."""
    assert reply.sampling is not None
    sampling, calls, errors = reply.sampling, 0, 0
    limit = limits.tokens and len(reply.prompt_ids) + limits.tokens
    while not reply.ending:
        parsed = model.read_calls(reply)
        if reply.truncated:
            is_spent = limit and len(reply.prompt_ids + reply.token_ids) >= limit
            reply.ending = "tokens" if is_spent else "length"
        elif not parsed.calls and not parsed.fault:
            reply.ending = "answered"
        elif len(reply.turns) >= limits.turns:
            reply.ending = "turns"
        else:
            said = as_assistant_message(reply, parsed)
            results, failed = await _results(said, parsed.fault, tools, limits.tool_timeout_s)
            calls, errors = calls + len(results), errors + failed
            try:
                following = await next_turn(model, reply, said, results, sampling, limit)
            except PromptTooLong:
                reply.ending = "context"
            else:
                reply, reply.ending = (following, None) if following else (reply, "tokens")
    reply.metrics |= {"turns": len(reply.turns), "tool_calls": calls, "tool_errors": errors}
    return reply


async def next_turn(
    model: Sampler,
    reply: Reply,
    said: Message,
    results: list[Message],
    sampling: Sampling,
    limit: int | None,
    roles_to_cut: Collection[str] = ("tool",),
) -> Reply | None:
    """`said` is the reply as a message. Returns None if the tokens so far reach `limit`."""
    room = model.chat.max_length - sampling.max_tokens
    if limit:
        left = limit - len(reply.prompt_ids) - len(reply.token_ids)
        for_answer = min(sampling.max_tokens, int(left * ANSWER_SHARE))
        room_in_budget = limit - max(for_answer, 1)
        # A budget that ends within the context also caps the next turn, which then always fits.
        room = room_in_budget if limit <= model.chat.max_length else min(room, room_in_budget)
    results, ids = cut_to_fit(results, partial(model.ids_after, reply), room, model.episode.counts, roles_to_cut)
    if limit and len(ids) >= limit:
        return None
    prompt = [*split_prefill(reply.prompt)[0], said, *results]
    turn = await model.one_turn(prompt, ids, sampling, limit and limit - len(ids), reply.id)
    return model.episode.add_turn(reply, turn)


def as_assistant_message(reply: Reply, parsed: Parsed) -> Message:
    if not parsed.calls:
        return {"role": "assistant", "content": reply.prefill + reply.text}
    # Nine letters and digits are what the strictest template takes for an id.
    calls = [
        tool_call(*it, digest([reply.prompt_ids, reply.token_ids, reply.id, place])[:9])
        for place, it in enumerate(parsed.calls)
    ]
    return {"role": "assistant", "content": parsed.content, "tool_calls": calls}


async def _results(said: Message, fault: str | None, tools: Toolbox, timeout_s: float) -> tuple[list[Message], int]:
    """Also returns how many are errors. Calls run in their order, as one may need what another did."""
    if fault:  # Some templates refuse a tool's message that follows no call.
        return [{"role": "user", "content": f"Error: your tool call cannot be read: {fault}"}], 1
    results, errors = [], 0
    for call in said["tool_calls"]:
        name = call["function"]["name"]
        try:
            result = await tools.call(name, call["function"]["arguments"], timeout_s)
        except CallFault as error:
            result = Result.of_fault(error)
            errors += 1
        content = result.encode(errors="replace").decode()
        message: Message = {"role": "tool", "content": content, "name": name, "tool_call_id": call["id"]}
        if result.returned != result:
            message["returned"] = result.returned
        results.append(message)
    return results, errors
