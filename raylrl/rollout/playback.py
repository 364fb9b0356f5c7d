"""A context in which given replies are played back in place of sampling, to score them again."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from raylrl.conversation.types import Message
from raylrl.errors import CannotPlayBack, ModelFailure
from raylrl.messages import as_turns
from raylrl.records import ChatResult, Completion, Reply
from raylrl.rollout.context import EpisodeContext, ModelClient
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.sampler import dialogue_after
from raylrl.tasks.job import Job
from raylrl.tasks.tools import CallFault, Toolbox

OF_THE_TOOL_LOOP = ("turns", "tool_calls", "tool_errors")


class PlaybackContext(EpisodeContext):
    """A given reply with `earlier` turns is a trajectory. Its turns are played as the task asks for them."""

    def __init__(
        self, job: Job, pools: PoolClient, episode_id: str, given: dict[str, list[Reply]], *, is_eval: bool = False
    ) -> None:
        super().__init__(job, pools, episode_id, is_eval=is_eval)
        self.unplayed = {name: list(replies) for name, replies in given.items()}
        replies = [reply for each in given.values() for reply in each]
        self.next_turns = {before: turn for it in replies for before, turn in zip(it.turns, it.turns[1:], strict=False)}
        # Playing gives each reply a new id, so these links are kept as they were recorded.
        by_id = {it.id: it for it in replies if it.id}
        self.parents = {it: by_id.get(it.turns[0].parent or "") for it in replies}
        first_turns = (it for it in next(given[it] for it in job.task.policies if it in given) if not self.parents[it])
        self.group_size = self.group_size if by_id else len(list(first_turns))

    def model(self, name: str) -> ModelClient:
        return PlayedModel(name, self) if name in self.unplayed else super().model(name)


class TrialContext(PlaybackContext):
    """No other model is called, and so none is loaded or paid for."""

    def model(self, name: str) -> ModelClient:
        self._require(name)
        return super().model(name) if name in self.unplayed else _SilentModel(name, self)

    def service(self, pool: str, **routing: Any) -> NoReturn:
        raise CannotPlayBack(f"a trial does not call {pool}")


class _SilentModel(ModelClient):
    async def sample(self, *arguments: Any, **options: Any) -> NoReturn:
        raise CannotPlayBack(f"a trial does not call {self.name}")

    async def verdicts(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ModelFailure("a trial asks no judge")  # The task then goes on to the other parts of its reward.


class PlayedModel(ModelClient):
    def __init__(self, name: str, ctx: PlaybackContext) -> None:
        super().__init__(name, ctx)
        self._ctx, self._unplayed = ctx, ctx.unplayed[name]

    async def sample(
        self,
        messages: Sequence[Message] | str,
        n: int = 1,
        *,
        pattern: str | None = None,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> list[Reply]:
        return self._play(self.as_given(messages), n, parent=None)

    async def continue_from(
        self, reply: Reply, messages: Sequence[Message] | str, n: int = 1, **sampling: Any
    ) -> list[Reply]:
        return self._play(dialogue_after(reply, as_turns(messages)), n, parent=reply)

    async def extend(
        self,
        reply: Reply,
        messages: Sequence[Message] | str,
        *,
        cut_to_fit: bool = False,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> Reply:
        if reply not in self._ctx.next_turns:
            raise CannotPlayBack("the task asks to extend a reply, and no further turn is given")
        turn = self._ctx.next_turns[reply]
        turn.ending = None  # The task decides that again.
        return self.episode.add_turn(reply, turn)

    async def act(
        self, messages: Sequence[Message] | str, tools: Sequence[Callable[..., Any]], n: int = 1, **how: Any
    ) -> list[Reply]:
        """Each given reply is a whole trajectory. Only an object's methods are called again, to restore its state."""
        replies = self._next(n, self.as_given(messages))
        methods = [tool for tool in tools if inspect.ismethod(tool) and tool.__self__ is not self._ctx.sandbox]
        stateful = Toolbox(methods, self._ctx.threads)
        for reply in replies:
            turns = reply.prompt[len(reply.turns[0].prompt) :]
            for call in (it["function"] for turn in turns for it in turn.get("tool_calls", [])):
                with suppress(CallFault):
                    await stateful.call(call["name"], call["arguments"], how.get("tool_timeout_s", 120))
            reply.prompt = reply.prompt or self.as_given(messages)
            reply.ending = reply.ending or ("length" if reply.truncated else "answered")
            reply.metrics = dict(zip(OF_THE_TOOL_LOOP, (1, 0, 0), strict=True)) | reply.metrics
        return self.episode.add_group(replies)

    def endpoint(self) -> NoReturn:
        raise CannotPlayBack("given replies cannot be played back to an agent; use `raylrl eval`")

    async def verdicts(self, prompt: list[Message], n: int = 1, **how: Any) -> ChatResult:
        return ChatResult([Completion(it.finish_reason, text=it.text) for it in self._next(n, prompt)])

    def _next(self, n: int, prompt: list[Message], parent: Reply | None = None) -> list[Reply]:
        """In their order, but first those that were sampled from this very prompt, or after this very reply."""
        if n > len(self._unplayed):
            raise CannotPlayBack(f"the task asks {self.name} for {n} replies, and only {len(self._unplayed)} are left")
        parents = self._ctx.parents
        taken = sorted(self._unplayed, key=lambda it: (parents[it] is not parent, it.turns[0].prompt != prompt))[:n]
        self._unplayed[:] = [it for it in self._unplayed if it not in taken]
        return taken

    def _play(self, prompt: list[Message], n: int, parent: Reply | None) -> list[Reply]:
        replies = [it.turns[0] for it in self._next(n, prompt, parent)]
        for reply in replies:
            reply.prompt, reply.parent, reply.ending = prompt, parent.id if parent else None, None
        return self.episode.add_group(replies)
