"""One trajectory with tools: the model calls, the tools answer, until it gives an answer or reaches a limit."""

from dataclasses import dataclass

from raylrl.config.models import Sampling
from raylrl.errors import PromptTooLong
from raylrl.messages import Message, split_prefill, tool_call
from raylrl.models.tool_calls import Parsed
from raylrl.records import Reply, digest
from raylrl.rollout.sampler import Sampler
from raylrl.tasks.tools import CallFault, Toolbox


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
                following = await _next_turn(model, reply, [said, *results], sampling, limit)
            except PromptTooLong:
                reply.ending = "context"
            else:
                reply, reply.ending = (following, None) if following else (reply, "tokens")
    reply.metrics |= {"turns": len(reply.turns), "tool_calls": calls, "tool_errors": errors}
    return reply


async def _next_turn(
    model: Sampler, reply: Reply, added: list[Message], sampling: Sampling, limit: int | None
) -> Reply | None:
    """`added` is the reply as a message, and then the tools' results. None if the tokens so far reach `limit`."""
    prompt, ids = [*split_prefill(reply.prompt)[0], *added], model.ids_after(reply, added[1:])
    if limit and len(ids) >= limit:
        return None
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
            content = await tools.call(name, call["function"]["arguments"], timeout_s)
        except CallFault as error:
            content, errors = f"Error: {error}", errors + 1
        content = content.encode(errors="replace").decode()
        results.append({"role": "tool", "content": content, "name": name, "tool_call_id": call["id"]})
    return results, errors
