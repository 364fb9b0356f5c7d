"""A context in which given replies are played back in place of sampling, for `raylrl score`."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from raylrl.errors import CannotPlayBack
from raylrl.messages import Message, as_turns
from raylrl.records import ChatResult, Completion, Reply
from raylrl.rollout.context import EpisodeContext, ModelClient
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.sampler import dialogue_after
from raylrl.tasks.job import Job


class PlaybackContext(EpisodeContext):
    def __init__(self, job: Job, pools: PoolClient, episode_id: str, given: dict[str, list[Reply]]) -> None:
        super().__init__(job, pools, episode_id)
        self.unplayed = {name: deque(replies) for name, replies in given.items()}
        self.group_size = next(len(given[name]) for name in job.task.policies if name in given)

    def model(self, name: str) -> ModelClient:
        return PlayedModel(name, self) if name in self.unplayed else super().model(name)


class PlayedModel(ModelClient):
    def __init__(self, name: str, ctx: PlaybackContext) -> None:
        super().__init__(name, ctx)
        self._unplayed = ctx.unplayed[name]

    async def sample(
        self, messages: Sequence[Message] | str, n: int = 1, *, pattern: str | None = None, **sampling: Any
    ) -> list[Reply]:
        return self._play(as_turns(messages), n, parent=None)

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        return self._play(dialogue_after(reply, as_turns(messages)), n, parent=reply.id)

    async def extend(self, reply: Reply, messages: Sequence[Message] | str, **sampling: Any) -> NoReturn:
        raise CannotPlayBack("given replies are single turns, and the task asks to extend one")

    async def act(
        self, messages: Sequence[Message] | str, tools: Sequence[Callable[..., Any]], n: int = 1, **how: Any
    ) -> list[Reply]:
        """Each given reply is a final answer."""
        replies = await self.sample(messages, n)
        for reply in replies:
            reply.ending = "length" if reply.truncated else "answered"
            reply.metrics |= {"turns": 1, "tool_calls": 0, "tool_errors": 0}
        return replies

    def endpoint(self) -> NoReturn:
        raise CannotPlayBack("given replies cannot be played back to an agent; use `raylrl eval`")

    async def verdicts(self, prompt: list[Message], n: int = 1, **how: Any) -> ChatResult:
        return ChatResult([Completion(it.finish_reason, text=it.text) for it in self._next(n)])

    def _next(self, n: int) -> list[Reply]:
        if n > len(self._unplayed):
            raise CannotPlayBack(f"the task asks {self.name} for {n} replies, and only {len(self._unplayed)} are left")
        return [self._unplayed.popleft() for _ in range(n)]

    def _play(self, prompt: list[Message], n: int, parent: str | None) -> list[Reply]:
        replies = self._next(n)
        for reply in replies:
            reply.prompt, reply.parent = prompt, parent
        return self.episode.add_group(replies)
