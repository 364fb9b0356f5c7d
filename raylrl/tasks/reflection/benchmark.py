"""The benchmark of the task `reflection`: a simulated user works through a list of problems with an agent, twice.

In the arm "memory", the policy updates its notes on the user after each conversation, and the agent reads those notes
in the next. In the arm "no_memory", the agent has no notes. Good notes should leave the user less to correct.

The simulated user keeps a *draft answer* to the problem, and updates it as the conversation goes on. A *correction* is
a turn in which the user asks the agent to keep to a preference.

`players` gives access to the models that play the user and the agent, and to the task's settings and prompts. A
result's `judge_failure` is set if the judge gave no usable verdict.
"""

import asyncio
import re
from collections.abc import Sequence
from typing import Literal

from raylrl import Message, ModelFailure, Reply, Row, Rubric
from raylrl.tasks.reflection.notes import parse_json_fields, reflection_prompt
from raylrl.tasks.reflection.rows import corrections_in
from raylrl.tasks.reflection.simulation import RolePlayers, simulate_conversation

Arm = Literal["memory", "no_memory"]


async def run_benchmark(players: RolePlayers, user: Row, problems: Sequence[Row]) -> list[Reply]:
    """Returns a `Reply` that stands for each conversation, in both arms. Its reward is whether the problem was solved.

    The reply's prompt is the conversation, and its text is the user's last draft answer.
    """
    no_memory_arm = asyncio.gather(*(_attempt_problem(players, user, problem, "no_memory") for problem in problems))
    with_memory, without_memory = await asyncio.gather(_run_memory_arm(players, user, problems), no_memory_arm)
    return [*with_memory, *without_memory]


async def _run_memory_arm(players: RolePlayers, user: Row, problems: Sequence[Row]) -> list[Reply]:
    """Attempts the problems in order, with the policy's notes carried from each conversation to the next."""
    notes = ""
    results = []
    for problem in problems:
        result = await _attempt_problem(players, user, problem, "memory", notes)
        conversation = result.prompt  # It is empty if the conversation failed.
        if conversation:
            new_notes = await _update_notes(players, notes, conversation)
            if new_notes:
                notes = new_notes
            result.metrics["memory/notes_written"] = bool(new_notes)
            result.info["notes"] = notes
        results.append(result)
    return results


async def _update_notes(players: RolePlayers, notes: str, conversation: Sequence[Message]) -> str | None:
    """Returns the policy's new notes after a conversation, or None if it wrote none that can be used."""
    prompt = reflection_prompt(players.prompts["reflection"], notes, conversation)
    try:
        (reply,) = await players.ctx.model("policy").sample(prompt)
    except ModelFailure:
        return None
    if reply.truncated:
        return None
    return parse_json_fields(reply.answer).get("agent_notes")  # `answer` is the text without any reasoning.


async def _attempt_problem(players: RolePlayers, user: Row, problem: Row, arm: Arm, notes: str = "") -> Reply:
    """Simulates one conversation, and returns a `Reply` that stands for it."""
    # An evaluation reports rewards by model, so only the arm that uses the policy's notes goes under its name.
    model = "policy" if arm == "memory" else arm
    result = Reply(model=model, text="", finish_reason="stop")
    try:
        session = await simulate_conversation(players, user, problem, notes)
    except ModelFailure as error:  # A failure costs one conversation, and not all of this user's.
        result.dropped = str(error)  # The result is left unscored, and this is logged as the reason.
        players.ctx.count("conversations/failed")
        return result
    result.prompt = session.conversation
    result.text = session.draft_answer
    result.reward = await _task_success(players, problem, session.draft_answer, result)
    # This drops the judge's own metric, "accuracy", whose mean would mix the two arms.
    result.metrics = {
        f"{arm}/user_effort": len(corrections_in(session.log)),
        f"{arm}/length": len(session.conversation),
    }
    if not result.judge_failure:
        result.metrics[f"{arm}/task_success"] = result.reward
    return result


async def _task_success(players: RolePlayers, problem: Row, draft_answer: str, result: Reply) -> float:
    """Returns 1 if the draft agrees with the problem's solution, and otherwise 0. Any verdict is recorded on `result`.

    With no judge, the draft must contain the solution's words.

    If the judge fails, this returns 0 and sets `result.judge_failure`. The rollout worker later removes the reward of
    such a result, unless the setting `on_judge_failure` is "zero".
    """
    if not draft_answer:
        return 0.0
    if not players.settings.has_model("judge"):
        return float(_spaced_words(problem["solution"]) in _spaced_words(draft_answer))
    rubric = Rubric(players.prompts["success"], {"accuracy": (0, 1)})
    material = problem | {"draft_answer": draft_answer}  # The judge sees the problem, its solution and the draft.
    grades = await players.ctx.grade(result, rubric, material)
    return grades["accuracy"]


def _spaced_words(text: str) -> str:
    """Returns the text's words in lower case, with a space on both sides of each, so that only whole words match."""
    words = re.findall(r"\w+", text.lower())
    return " " + " ".join(words) + " "
