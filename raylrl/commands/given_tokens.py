"""Token ids for the replies that `raylrl score` is given, as a reward may count them."""

from collections.abc import Sequence

from raylrl.console import say
from raylrl.conversation.types import Message
from raylrl.errors import UsageError
from raylrl.models.chat import Chat
from raylrl.models.open_reasoning import opens_reasoning
from raylrl.records import Reply, Row
from raylrl.tasks.job import Job

ANY_PROMPT: list[Message] = [{"role": "user", "content": "a"}]  # A file's reply has no prompt until it is played.


class GivenTokens:
    def __init__(self, job: Job) -> None:
        self._chats: dict[str, Chat] = {}
        self._last_encoded: tuple[str, list[Message], list[int]] = "", [], []
        for name in job.task.policies:
            if job.settings.models[name].is_hosted:
                try:
                    self._chats[name] = Chat(name, job.settings.models[name], is_generic=True)
                except UsageError as error:
                    say(f"The replies of {name} carry only the token ids that a run has stored: {error}")

    def add_to(self, reply: Reply, line: Row | None = None) -> None:
        """With the reply's sample `line`, those that were sampled. Otherwise those that its text would have."""
        chat = self._chats.get(reply.model)
        stored_turns = _turns_in(line) if line else [{} for _ in reply.turns]
        for turn, stored in zip(reply.turns, stored_turns, strict=True):
            if "token_ids" in stored:
                turn.token_ids = stored["token_ids"]
            elif chat:
                turn.token_ids = _of_length(
                    chat.encode_reply(turn.text, finished=not turn.truncated), stored.get("tokens")
                )
            if "added_ids" in stored:
                before = turn.earlier[-1]
                turn.prompt_ids = before.prompt_ids + before.token_ids + stored["added_ids"]
            elif chat and turn.prompt:
                turn.prompt_ids = self._encoded(turn.model, turn.prompt)
            if chat:
                cue = turn.prompt_ids or self._encoded(turn.model, ANY_PROMPT)
                turn.starts_in_reasoning = opens_reasoning(chat, cue, turn.prefill)

    def _encoded(self, name: str, prompt: list[Message]) -> list[int]:
        """A group's replies come one after the other, and have one prompt."""
        if self._last_encoded[:2] != (name, prompt):
            self._last_encoded = name, prompt, self._chats[name].encode_prompt(prompt)
        return self._last_encoded[2]


def _turns_in(line: Row) -> Sequence[Row]:
    """A line's own `tokens` are those of all its turns."""
    earlier = line.get("earlier", [])
    earlier_tokens = sum(turn.get("tokens", 0) for turn in earlier)
    is_counted = all("tokens" in turn for turn in [line, *earlier])
    return [*earlier, line | {"tokens": line["tokens"] - earlier_tokens if is_counted else None}]


def _of_length(ids: list[int], length: int | None) -> list[int]:
    """An older run kept only the number of a reply's tokens. Its last token is repeated, or others left out."""
    if not length or not ids:
        return ids
    return ids[:-1][: length - 1] + ids[-1:] * max(length - len(ids) + 1, 1)
