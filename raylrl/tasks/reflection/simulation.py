"""Simulates one conversation between a user, who has a problem and preferences, and an agent, who may have notes.

There are three roles, each with settings under `models.ROLE`: "user", "agent", and "teacher", which writes gold notes.
The policy learns to write notes on a user, and a judge grades them against those gold notes. A role's player is the
model that actually answers for it.

The argument `user` is a row with the simulated user's `persona` and `preferences`. `quoted` turns named sections into
escaped text between tags, which a model cannot mistake for its instructions.

A reply's `answer` is its text without any reasoning.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raylrl import Context, Message, ModelFailure, Reply, Row, quoted
from raylrl.tasks.reflection.notes import parse_json_fields, with_speaker_labels
from raylrl.tasks.reflection.settings import ReflectionSettings

# The keys of the JSON object with which the user answers, as prompts/user.txt describes them.
# "enforce_preferences" is true in a turn in which the user demands that the agent keep to a preference.
USER_KEYS = ("enforce_preferences", "reasoning", "draft_answer", "should_terminate", "response")
BOOLEAN_KEYS = ("enforce_preferences", "should_terminate")
END_MARKER = "TERMINATE"  # The user puts this in a response to end the conversation.
JSON_STRING_CHARACTER = r"[ !#-\[\]-~]"  # Any printable ASCII character but a double quote and a backslash.


def model_for_role(role: str, settings: ReflectionSettings) -> str:
    """Returns the name of the model that plays a role.

    A role with no model of its own is played by the judge or, failing that, by `models.stand_in`, a small model that
    the default settings for CPUs provide. With `benchmark=true`, which evaluates by simulating users, the policy plays
    an agent that has no model.
    """
    if role == "agent" and settings.benchmark and not settings.has_model(role):
        return "policy"
    for name in (role, "judge", "stand_in"):
        if settings.has_model(name):
            return name
    return role  # Asking for this model then fails, with an error that names the role's setting.


@dataclass(frozen=True)
class RolePlayers:
    """Samples from the models that play the roles. It also carries the task's settings and prompts."""

    ctx: Context
    settings: ReflectionSettings
    prompts: Mapping[str, str]

    async def sample(self, role: str, messages: Sequence[Message], pattern: str | None = None) -> Reply:
        """Returns one reply from the role's player, sampled with the role's settings and not with the player's.

        `pattern` is a regular expression to which decoding is constrained.
        """
        player = model_for_role(role, self.settings)
        roles_sampling = self.settings.models[role].sampling
        players_sampling = self.settings.models[player].sampling
        if player == "policy":
            # In an evaluation, `eval.sampling` applies to the policy. Passing every field overrides that too.
            passed_fields = set(roles_sampling.model_dump())
        else:
            # Every field that is passed is sent to a remote model's server. So a field that the role leaves at its
            # default is passed only if it has to override a value that is set for the player.
            passed_fields = roles_sampling.model_fields_set | players_sampling.model_fields_set
        sampling = roles_sampling.model_dump(include=passed_fields)
        (reply,) = await self.ctx.model(player).sample(messages, pattern=pattern, **sampling)
        return reply

    async def sample_json(
        self, role: str, messages: Sequence[Message], keys: Sequence[str], required: Collection[str]
    ) -> dict[str, str]:
        """Asks a role for a JSON object with `keys`, and returns its non-empty fields as text.

        Raises `ModelFailure` if none of the role's attempts is finished and has all the `required` keys.
        """
        for _ in range(self.settings.models[role].attempts):
            reply = await self.sample(role, messages, self._json_pattern(role, keys))
            fields = parse_json_fields(reply.answer)
            if reply.finish_reason == "stop" and all(key in fields for key in required):
                return fields
        raise ModelFailure(f"the {role} gave no whole JSON object with {' and '.join(required)}")

    def _json_pattern(self, role: str, keys: Sequence[str]) -> str | None:
        """Returns a regular expression for an object with `keys`, for a model that is too small to write JSON unaided.

        Returns None unless `max_field_characters` is set. A model behind a URL is taken to be large enough.
        """
        player = self.settings.resolve_alias(model_for_role(role, self.settings))
        max_characters = self.settings.max_field_characters
        if self.settings.models[player].url or not max_characters:
            return None
        # A text must begin with a letter or a digit, so that it is never blank.
        text_pattern = '"[A-Za-z0-9]' + JSON_STRING_CHARACTER + "{0," + str(max_characters - 1) + '}"'
        field_patterns = []
        for key in keys:
            value_pattern = "(true|false)" if key in BOOLEAN_KEYS else text_pattern
            field_patterns.append(f'"{key}": {value_pattern}')
        return r"\{" + ", ".join(field_patterns) + r"\}"


@dataclass
class Session:
    """One simulated conversation."""

    conversation: list[Message]
    log: list[dict[str, str]] = field(default_factory=list)
    """The JSON object that the user wrote in each turn. Only its "response" goes into the conversation."""

    @property
    def draft_answer(self) -> str:
        """The user's latest answer to the problem, or "" if the user has given none."""
        for entry in reversed(self.log):
            if "draft_answer" in entry:
                return entry["draft_answer"]
        return ""


async def simulate_conversation(players: RolePlayers, user: Row, problem: Row, notes: str = "") -> Session:
    """Lets the user and the agent take turns, until the user ends the conversation or `max_rounds` is reached."""
    session = Session([{"role": "assistant", "content": players.prompts["greeting"]}])
    for _ in range(players.settings.max_rounds):
        user_fields = await _user_turn(players, user, problem, session)
        session.log.append(user_fields)
        session.conversation.append({"role": "user", "content": user_fields["response"]})
        if END_MARKER in user_fields["response"]:
            break
        agent_answer = await _agent_turn(players, notes, session)
        session.conversation.append({"role": "assistant", "content": agent_answer})
    return session


async def _user_turn(players: RolePlayers, user: Row, problem: Row, session: Session) -> dict[str, str]:
    """Returns the fields of the user's next turn, in which the user first checks each preference."""
    preference_lines = []
    preference_keys = []
    for number, preference in enumerate(user["preferences"], start=1):
        preference_lines.append(f"{number}. {preference}")
        preference_keys.append(f"preference_{number}_satisfied")
    material: Any = {
        "persona": user["persona"],
        "preferences": "\n".join(preference_lines),
        "problem": problem["problem"],
        "conversation": with_speaker_labels(session.conversation),
        "your_draft_answer": session.draft_answer or "I don't know",
    }
    messages = [{"role": "system", "content": players.prompts["user"]}, {"role": "user", "content": quoted(material)}]
    keys = [*preference_keys, *USER_KEYS]
    return await players.sample_json("user", messages, keys, required=["enforce_preferences", "response"])


async def _agent_turn(players: RolePlayers, notes: str, session: Session) -> str:
    """Returns the agent's next message. An agent that has notes first picks out those that apply."""
    system_text = players.prompts["agent"]
    if notes:
        relevant_notes = await _relevant_notes(players, notes, session)
        system_text += "\n\n" + quoted({"your_notes_on_this_user": notes, "notes_that_apply_now": relevant_notes})
    # The greeting is left out, as many chat templates refuse a conversation that the assistant opens.
    _greeting, *turns = session.conversation
    reply = await players.sample("agent", [{"role": "system", "content": system_text}, *turns])
    return reply.answer


async def _relevant_notes(players: RolePlayers, notes: str, session: Session) -> str:
    """Returns the notes that the agent finds relevant to its next message, or all the notes if that call fails."""
    material: Any = {"notes": notes, "conversation": with_speaker_labels(session.conversation)}
    messages = [{"role": "user", "content": f"{players.prompts['recall']}\n\n{quoted(material)}"}]
    try:
        fields = await players.sample_json("agent", messages, ["reasoning", "relevant_notes"], required=["reasoning"])
    except ModelFailure:
        players.ctx.count("recalls/failed")
        return notes
    return fields.get("relevant_notes", "None.")
