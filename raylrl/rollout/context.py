"""The `ctx` that a task's code gets, with its models, scorers and sandbox. `raylrl.tasks.api` documents each method."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from raylrl.cluster.resources import SANDBOX
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.models import START
from raylrl.errors import CallExpired, SandboxFailure, UsageError, did_you_mean
from raylrl.messages import Message, as_messages
from raylrl.records import BertScore, Execution, Reply, derive_seed
from raylrl.rollout.endpoint import OpenEndpoint
from raylrl.rollout.episode import EpisodeState
from raylrl.rollout.judges import Judging
from raylrl.rollout.killable import call_in_process
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.sampler import Sampler
from raylrl.rollout.tool_loop import TurnLimits, run_tool_loop
from raylrl.tasks.job import Job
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
        modules = tuple(it.module for name, it in self.job.spec.functions.items() if named[name] == "reward")
        options: dict[str, Any] = {"processes": self.settings.rollout.processes, "modules": modules}
        try:
            return await call_in_process(function, *arguments, timeout_s=timeout_s, **options)
        except CallExpired:
            for reply in self.policy_replies:
                # Python keeps one copy of each text of a single character, so those do not tell replies apart.
                if any(it is reply or (it is reply.text and len(reply.text) > 1) for it in arguments):
                    reply.failure = "timeout"
            raise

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


class ModelClient(Sampler):
    """Adds the two kinds of agent to plain sampling: the loop over a task's tools, and a user's own agent code."""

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
        toolbox, limits = Toolbox(tools), TurnLimits(max_turns, max_total_tokens, tool_timeout_s)
        each_turn = self.sampling(sampling)
        replies = await self.sample(toolbox.offered_in(messages), n, **each_turn.capped(max_total_tokens).model_dump())
        for reply in replies:
            reply.sampling = each_turn
        return await gather_or_cancel(run_tool_loop(it, self, toolbox, limits) for it in replies)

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
        staged = {_checked_name(name): await _content(it) for name, it in (files or {}).items()}
        sandbox: SandboxService = self.episode.service(SANDBOX)
        return await sandbox.run(code, staged)

    async def python(self, code: str) -> str:
        """Runs a Python program from scratch, and returns what it prints."""
        result = await self.run(code)
        text = result.stdout + result.stderr
        text = text if len(text) <= MAX_SHOWN_CHARS else f"[the start is cut]\n{text[-MAX_SHOWN_CHARS:]}"
        if result.status not in ("ok", "error"):
            return f"{text}\nThe program overran a limit: {result.status}.".lstrip()
        return text or f"The program printed nothing, and ended with status {result.exit_code}."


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
