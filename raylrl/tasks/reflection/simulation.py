"""One conversation between a simulated user, who has a problem and preferences, and an agent, who may have notes."""

from dataclasses import dataclass, field
from typing import Any

from raylrl import Message, ModelFailure, Row, quoted
from raylrl.tasks.reflection.cast import Cast
from raylrl.tasks.reflection.notes import transcript

USER_KEYS = ("enforce_preferences", "reasoning", "draft_answer", "should_terminate", "response")
END = "TERMINATE"


@dataclass
class Session:
    conversation: list[Message]
    log: list[dict[str, str]] = field(default_factory=list)
    """The user's JSON of each turn."""

    @property
    def draft(self) -> str:
        return next((it["draft_answer"] for it in reversed(self.log) if "draft_answer" in it), "")


async def converse(cast: Cast, user: Row, problem: Row, notes: str = "") -> Session:
    session = Session([{"role": "assistant", "content": cast.prompts["greeting"]}])
    for _ in range(cast.settings.max_rounds):
        turn = await _user_turn(cast, user, problem, session)
        session.log.append(turn)
        session.conversation.append({"role": "user", "content": turn["response"]})
        if END in turn["response"]:
            break
        session.conversation.append({"role": "assistant", "content": await _agent_turn(cast, notes, session)})
    return session


async def _user_turn(cast: Cast, user: Row, problem: Row, session: Session) -> dict[str, str]:
    numbered = list(enumerate(user["preferences"], 1))
    material: Any = {
        "persona": user["persona"],
        "preferences": "\n".join(f"{number}. {text}" for number, text in numbered),
        "problem": problem["problem"],
        "conversation": transcript(session.conversation),
        "your_draft_answer": session.draft or "I don't know",
    }
    messages = [{"role": "system", "content": cast.prompts["user"]}, {"role": "user", "content": quoted(material)}]
    keys = [*(f"preference_{number}_satisfied" for number, _ in numbered), *USER_KEYS]
    return await cast.fill_in("user", messages, keys, required=["enforce_preferences", "response"])


async def _agent_turn(cast: Cast, notes: str, session: Session) -> str:
    system = cast.prompts["agent"]
    if notes:
        recalled = await _recall(cast, notes, session)
        system += "\n\n" + quoted({"your_notes_on_this_user": notes, "notes_that_apply_now": recalled})
    # The greeting is left out, as many chat templates refuse a conversation that the assistant opens.
    return (await cast.say("agent", [{"role": "system", "content": system}, *session.conversation[1:]])).text


async def _recall(cast: Cast, notes: str, session: Session) -> str:
    material: Any = {"notes": notes, "conversation": transcript(session.conversation)}
    messages = [{"role": "user", "content": f"{cast.prompts['recall']}\n\n{quoted(material)}"}]
    try:
        fields = await cast.fill_in("agent", messages, ["reasoning", "relevant_notes"], required=["reasoning"])
    except ModelFailure:
        cast.ctx.count("recalls/failed")
        return notes
    return fields.get("relevant_notes", "None.")
