"""The `ctx` that a task's code gets, with its models, scorers and sandbox. `raylrl.tasks.api` documents each method."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from raylrl.cluster.resources import SANDBOX
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.models import START
from raylrl.conversation.types import Message
from raylrl.errors import CallExpired, PromptTooLong, SandboxFailure, UsageError, did_you_mean
from raylrl.messages import as_messages, as_turns
from raylrl.records import BertScore, Execution, Reply, derive_seed
from raylrl.rollout.endpoint import OpenEndpoint
from raylrl.rollout.episode import EpisodeState
from raylrl.rollout.judges import Judging
from raylrl.rollout.killable import call_in_process
from raylrl.rollout.main_thread import MainThread
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.sampler import Sampler, dialogue_after
from raylrl.rollout.tool_loop import TurnLimits, next_turn, run_tool_loop
from raylrl.tasks.api import SandboxProgram
from raylrl.tasks.job import Job
from raylrl.tasks.threads import Threads, Unfinished
from raylrl.tasks.tools import Toolbox

if TYPE_CHECKING:  # A rollout worker must not import torch.
    from raylrl.actors.sandbox import SandboxService
    from raylrl.actors.scorer import ScorerService

MAX_SHOWN_CHARS = 2000


class EpisodeContext(Judging):
    def __init__(self, job: Job, pools: PoolClient, episode_id: str, *, is_eval: bool = False) -> None:
        super().__init__(job, pools, episode_id, is_eval=is_eval)
        self.steps: int | None = job.settings.steps
        self.group_size = job.settings.eval.samples if is_eval else job.settings.batch.group_size
        self.random = random.Random(derive_seed(job.settings.seed, episode_id))
        self.sandbox = SandboxClient(self)
        self._modules = (job.spec.code.module, *(function.module for function in job.spec.functions.values()))
        self.threads = Threads(MainThread(self._modules, job.settings.rollout.processes).call)

    def model(self, name: str) -> "ModelClient":
        self._require(name)
        return ModelClient(name, self)

    def scorer(self, name: str) -> "ScorerClient":
        self._require(name)
        if name not in self.job.task.scorers:
            raise UsageError(f'ctx.scorer("{name}") needs "{name}" among the task\'s `scorers`.')
        return ScorerClient(self.settings.target_of(name), self)

    async def call(self, function: Callable[..., Any], *arguments: Any, timeout_s: float = 30) -> Any:
        named = self.settings.named_functions()
        rewards = tuple(
            function.module for name, function in self.job.spec.functions.items() if named[name] == "reward"
        )
        try:
            return await call_in_process(
                function,
                *arguments,
                timeout_s=timeout_s,
                processes=self.settings.rollout.processes,
                modules=rewards,
                importable=self._modules,
            )
        except CallExpired:
            for reply in self.policy_replies:
                if any(_stands_for(argument, reply) for argument in arguments):
                    reply.failure = "timeout"
            raise

    async def in_thread(
        self, function: Callable[..., Any], *arguments: Any, timeout_s: float | None = None, keeps_thread: bool = False
    ) -> Any:
        try:
            return await self.threads.call(function, *arguments, timeout_s=timeout_s, keeps_thread=keeps_thread)
        except Unfinished as error:
            if timeout_s is None:
                raise
            raise CallExpired(str(error)) from None

    def count(self, name: str) -> None:
        self.counts[name] += 1

    def _require(self, name: str) -> None:
        settings = self.settings
        if name.endswith(START) and name not in settings.models:
            raise UsageError(f'ctx.model("{name}") needs "{name}" among the task\'s `judges`, so that it is kept.')
        if not settings.has_model(name):
            known = [it for it in settings.models if settings.has_model(it)]
            hint = "" if name in settings.models else f" {did_you_mean(name, known)}"
            raise UsageError(f'The task uses the model "{name}". Set models.{name}.path or models.{name}.url.{hint}')


def _stands_for(argument: object, reply: Reply) -> bool:
    if argument is reply:
        return True
    if not isinstance(argument, str) or not argument:
        return False
    if reply.answer != reply.text and argument == reply.answer:
        return True
    # Python keeps one copy of each text of a single character, so those do not tell replies apart.
    return argument is reply.text and len(argument) > 1


class ModelClient(Sampler):
    """Adds the two kinds of agent to plain sampling: the loop over a task's tools, and a user's own agent code."""

    episode: EpisodeContext

    async def sample(
        self,
        messages: Sequence[Message] | str,
        n: int = 1,
        *,
        pattern: str | None = None,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> list[Reply]:
        if max_total_tokens is None:
            return await super().sample(messages, n, pattern=pattern, **sampling)
        each_turn = self.sampling(sampling)
        replies = await super().sample(messages, n, pattern=pattern, **each_turn.capped(max_total_tokens).model_dump())
        for reply in replies:
            reply.sampling = each_turn  # The loss and the overlong penalty go by the run's limit.
        return replies

    async def extend(
        self,
        reply: Reply,
        messages: Sequence[Message] | str,
        *,
        cut_to_fit: bool = False,
        max_total_tokens: int | None = None,
        **sampling: Any,
    ) -> Reply:
        turns = as_turns(messages)
        roles = ("tool", "user") if cut_to_fit else ("tool",)
        if cut_to_fit or max_total_tokens:
            self.require_hosted("cut_to_fit" if cut_to_fit else "max_total_tokens")
        if max_total_tokens or (not self._is_remote and any(turn["role"] in roles for turn in turns)):
            limit = max_total_tokens and len(reply.turns[0].prompt_ids) + max_total_tokens
            said = dialogue_after(reply, [])[-1]
            with suppress(PromptTooLong):  # The plain way meets it again, and knows what becomes of the trajectory.
                following = await next_turn(self, reply, said, turns, self.sampling(sampling), limit, roles)
                if following is None:
                    reply.ending = "tokens"
                return following or reply
        return await super().extend(reply, turns, **sampling)

    async def act(
        self,
        messages: Sequence[Message] | str,
        tools: Sequence[Callable[..., Any]],
        n: int = 1,
        *,
        max_turns: int = 8,
        max_total_tokens: int | None = None,
        tool_timeout_s: float = 120,
        **sampling: Any,
    ) -> list[Reply]:
        self.require_hosted("act")
        if min(max_turns, 1 if max_total_tokens is None else max_total_tokens) < 1:
            raise ValueError("max_turns and max_total_tokens must be at least 1")
        toolbox = Toolbox(tools, self.episode.threads)
        limits = TurnLimits(max_turns, max_total_tokens, tool_timeout_s)
        replies = await self.sample(toolbox.offered_in(messages), n, max_total_tokens=max_total_tokens, **sampling)
        return await gather_or_cancel(run_tool_loop(reply, self, toolbox, limits) for reply in replies)

    def endpoint(self) -> OpenEndpoint:
        self.require_hosted("endpoint")
        return OpenEndpoint(self, f"{self.episode.episode_id}/{self.episode.next_group()}")


@dataclass(frozen=True)
class ScorerClient:
    name: str
    episode: EpisodeState

    async def similarity(self, texts: Sequence[str], references: Sequence[str]) -> list[list[float]]:
        if not texts or not references:
            return [[] for _ in texts]
        return await self._scorer(texts).similarity(list(texts), list(references))

    async def score(self, texts: Sequence[str | Sequence[Message]]) -> list[float] | None:
        given = [it if isinstance(it, str) else as_messages(it) for it in texts]
        return await self._scorer(given).score(given) if given else []

    async def bertscore(self, texts: Sequence[str], references: Sequence[str], *, layer: int) -> list[BertScore]:
        if len(texts) != len(references):
            raise ValueError(f"bertscore needs a reference for each text, not {len(references)} for {len(texts)}")
        return await self._scorer(texts).bertscore(list(texts), list(references), layer) if texts else []

    def _scorer(self, texts: Sequence[object]) -> "ScorerService":
        return self.episode.service(self.name, load=len(texts))


@dataclass(frozen=True)
class SandboxClient:
    episode: EpisodeState

    async def run(self, code: str, files: Mapping[str, str | bytes | Path] | None = None) -> Execution:
        staged = await _staged(files or {})
        sandbox: SandboxService = self.episode.service(SANDBOX)
        return await sandbox.run(code, staged)

    async def run_linked(self, first: SandboxProgram, second: SandboxProgram) -> list[Execution]:
        programs = [(code, await _staged(files)) for code, files in (first, second)]
        sandbox: SandboxService = self.episode.service(SANDBOX)
        return await sandbox.run_together(programs)

    async def python(self, code: str) -> str:
        """Runs a Python program from scratch, and returns what it prints."""
        result = await self.run(code)
        text = result.stdout + result.stderr
        text = text if len(text) <= MAX_SHOWN_CHARS else f"[the start is cut]\n{text[-MAX_SHOWN_CHARS:]}"
        if result.status not in ("ok", "error"):
            return f"{text}\nThe program overran a limit: {result.status}.".lstrip()
        return text or f"The program printed nothing, and ended with status {result.exit_code}."


async def _staged(files: Mapping[str, str | bytes | Path]) -> dict[str, bytes]:
    return {_checked_name(name): await _content(file) for name, file in files.items()}


def _checked_name(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise SandboxFailure(f"the file {name!r} would lie outside the program's folder")
    return str(path)


async def _content(file: str | bytes | Path) -> bytes:
    if not isinstance(file, Path):
        return file.encode() if isinstance(file, str) else file
    try:
        return await asyncio.to_thread(file.read_bytes)
    except OSError as error:
        raise SandboxFailure(f"the program's file {file} cannot be read: {error.strerror}") from None
