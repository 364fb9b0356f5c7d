"""One user works through the problems in order: once with the policy's notes carried forward, and once with none."""

import asyncio
import re
from collections.abc import Sequence

from raylrl import Message, ModelFailure, Reply, Row, Rubric
from raylrl.tasks.reflection.notes import fields_of, reflection_prompt
from raylrl.tasks.reflection.rows import corrections_in
from raylrl.tasks.reflection.simulation import Cast, Session, converse


async def run_benchmark(cast: Cast, user: Row, problems: Sequence[Row]) -> list[Reply]:
    """A reply for each conversation: its last draft answer. Those of "policy" had memory."""
    alone = asyncio.gather(*(_attempt(cast, user, problem, "no_memory") for problem in problems))
    with_memory, without = await asyncio.gather(_with_memory(cast, user, problems), alone)
    return [*with_memory, *without]


async def _with_memory(cast: Cast, user: Row, problems: Sequence[Row]) -> list[Reply]:
    notes, results = "", []
    for problem in problems:
        result = await _attempt(cast, user, problem, "memory", notes)
        if result.prompt:
            new_notes = await _reflect(cast, notes, result.prompt)
            notes = new_notes or notes
            result.metrics["memory/notes_written"], result.info["notes"] = bool(new_notes), notes
        results.append(result)
    return results


async def _reflect(cast: Cast, notes: str, conversation: Sequence[Message]) -> str | None:
    try:
        (reply,) = await cast.ctx.model("policy").sample(
            reflection_prompt(cast.prompts["reflection"], notes, conversation)
        )
    except ModelFailure:
        return None
    return None if reply.truncated else fields_of(reply.answer).get("agent_notes")


async def _attempt(cast: Cast, user: Row, problem: Row, arm: str, notes: str = "") -> Reply:
    result = Reply("policy" if arm == "memory" else arm, "", "stop")
    try:
        session = await converse(cast, user, problem, notes)
    except ModelFailure as error:  # It costs one conversation, and not all of this user's.
        result.dropped = str(error)
        cast.ctx.count("conversations/failed")
        return result
    result.prompt, result.text = session.conversation, session.draft
    result.reward = await _success(cast, problem, session, result)
    result.metrics = {f"{arm}/user_effort": len(corrections_in(session.log)), f"{arm}/length": len(result.prompt)}
    if not result.judge_failure:
        result.metrics[f"{arm}/task_success"] = result.reward
    return result


async def _success(cast: Cast, problem: Row, session: Session, result: Reply) -> float:
    if not session.draft:
        return 0.0
    if not cast.settings.has_model("judge"):
        return float(_words(problem["solution"]) in _words(session.draft))
    rubric, material = Rubric(cast.prompts["success"], {"accuracy": (0, 1)}), problem | {"draft_answer": session.draft}
    return (await cast.ctx.grade(result, rubric, material))["accuracy"]


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "
