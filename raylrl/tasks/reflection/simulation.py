"""One conversation between a simulated user, who has a problem and preferences, and an agent, who may have notes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raylrl import Context, Message, ModelFailure, Reply, Row, quoted
from raylrl.tasks.reflection.notes import fields_of, transcript
from raylrl.tasks.reflection.settings import ReflectionSettings

FLAGS = ("enforce_preferences", "should_terminate")
USER_KEYS = ("enforce_preferences", "reasoning", "draft_answer", "should_terminate", "response")
END = "TERMINATE"


def player_of(role: str, settings: ReflectionSettings) -> str:
    """A role with no model of its own is played by the judge, or failing that by the `cpu` profile's stand-in."""
    if role == "agent" and settings.benchmark and not settings.has_model(role):
        return "policy"
    return next((name for name in (role, "judge", "stand_in") if settings.has_model(name)), role)


@dataclass(frozen=True)
class Cast:
    ctx: Context
    settings: ReflectionSettings
    prompts: Mapping[str, str]

    async def say(self, role: str, messages: Sequence[Message], pattern: str | None = None) -> Reply:
        """With the role's sampling settings, whoever plays it."""
        player = player_of(role, self.settings)
        of_role, of_player = self.settings.models[role].sampling, self.settings.models[player].sampling
        # A default is named only where it replaces something, as a remote model is sent whatever is named.
        named = of_role.model_fields_set | of_player.model_fields_set
        if player == "policy":
            named = set(of_role.model_dump())  # An evaluation's settings are replaced too.
        (reply,) = await self.ctx.model(player).sample(messages, pattern=pattern, **of_role.model_dump(include=named))
        return reply

    async def fill_in(
        self, role: str, messages: Sequence[Message], keys: Sequence[str], required: Collection[str]
    ) -> dict[str, str]:
        """The fields of the role's JSON answer. Raises `ModelFailure` if no attempt has all that are `required`."""
        for _ in range(self.settings.models[role].attempts):
            reply = await self.say(role, messages, self._pattern(role, keys))
            fields = fields_of(reply.answer)
            if reply.finish_reason == "stop" and fields.keys() >= set(required):
                return fields
        raise ModelFailure(f"the {role} gave no whole JSON object with {' and '.join(required)}")

    def _pattern(self, role: str, keys: Sequence[str]) -> str | None:
        """For a model that is too small to write JSON unaided. One behind a URL is taken to be large enough."""
        player = self.settings.models[self.settings.target_of(player_of(role, self.settings))]
        if player.url or not self.settings.max_field_characters:
            return None
        text = rf'"[A-Za-z0-9][ !#-\[\]-~]{{0,{self.settings.max_field_characters - 1}}}"'
        return r"\{" + ", ".join(f'"{key}": {"(true|false)" if key in FLAGS else text}' for key in keys) + r"\}"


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
    return (await cast.say("agent", [{"role": "system", "content": system}, *session.conversation[1:]])).answer


async def _recall(cast: Cast, notes: str, session: Session) -> str:
    material: Any = {"notes": notes, "conversation": transcript(session.conversation)}
    messages = [{"role": "user", "content": f"{cast.prompts['recall']}\n\n{quoted(material)}"}]
    try:
        fields = await cast.fill_in("agent", messages, ["reasoning", "relevant_notes"], required=["reasoning"])
    except ModelFailure:
        cast.ctx.count("recalls/failed")
        return notes
    return fields.get("relevant_notes", "None.")
