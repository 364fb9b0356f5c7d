"""The models that play the user, the agent and the teacher, and how they are asked for JSON."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from raylrl import Context, Message, ModelFailure, Reply
from raylrl.tasks.reflection.notes import fields_of
from raylrl.tasks.reflection.settings import ReflectionSettings

FLAGS = ("enforce_preferences", "should_terminate")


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
        model = self.ctx.model(player_of(role, self.settings))
        (reply,) = await model.sample(messages, pattern=pattern, **self.settings.models[role].sampling.model_dump())
        return reply

    async def fill_in(
        self, role: str, messages: Sequence[Message], keys: Sequence[str], required: Collection[str]
    ) -> dict[str, str]:
        """The fields of the role's JSON answer. Raises `ModelFailure` if no attempt has all that are `required`."""
        for _ in range(self.settings.models[role].attempts):
            reply = await self.say(role, messages, self._pattern(role, keys))
            fields = fields_of(reply.text)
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
