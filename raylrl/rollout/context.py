"""The `ctx` that a task's code gets."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from raylrl.config.models import START
from raylrl.errors import CallExpired, UsageError, did_you_mean
from raylrl.job import Job
from raylrl.records import Reply, Usage, derive_seed
from raylrl.rollout.judges import Judges
from raylrl.rollout.killable import call_in_process
from raylrl.rollout.named_model import NamedModel
from raylrl.rollout.named_scorer import NamedScorer
from raylrl.rollout.route import Route
from raylrl.rollout.routed_sandbox import RoutedSandbox


class EpisodeContext(Judges):
    def __init__(self, job: Job, route: Route, episode_id: str, *, is_eval: bool = False) -> None:
        super().__init__()
        self.steps: int | None = job.settings.steps
        self.ends_overflows = False
        """Whether a trajectory that fills its context just ends, as the task does not handle that error."""
        self.job, self.route, self.episode_id, self.is_eval = job, route, episode_id, is_eval
        self.settings = settings = job.settings
        self.group_size = settings.eval.samples if is_eval else settings.batch.group_size
        self.random = random.Random(derive_seed(settings.seed, episode_id))
        self.sandbox = RoutedSandbox(route)
        self.counts: Counter[str] = Counter()
        self.usage: dict[str, Usage] = defaultdict(Usage, {"judge": Usage()} if settings.has_model("judge") else {})
        self.policy_replies: list[Reply] = []
        self.answers = 0
        self._groups = itertools.count()
        self._asked: Counter[int] = Counter()
        self._branches: Counter[Reply] = Counter()

    def model(self, name: str) -> NamedModel:
        self._require(name)
        return NamedModel(name, self)

    def scorer(self, name: str) -> NamedScorer:
        self._require(name)
        if name not in self.job.task.scorers:
            raise UsageError(f'ctx.scorer("{name}") needs "{name}" among the task\'s `scorers`.')
        return NamedScorer(self.settings.target_of(name), self.route)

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

    def next_seed(self, *call: object) -> int:
        """It depends on what is asked, not on the order in which a task's concurrent calls happen to run."""
        key = derive_seed(*call)
        self._asked[key] += 1
        return derive_seed(self.settings.seed, self.episode_id, key, self._asked[key])

    def next_group(self) -> str:
        return str(next(self._groups))

    def join(self, before: Reply, turn: Reply) -> Reply:
        """Makes `turn` stand for the trajectory, in the place of `before`."""
        self._branches[before] += 1
        turn.id, turn.parent = f"{before.id}+{self._branches[before]}", before.id
        turn.group, turn.earlier = before.group, before.turns
        if turn.model in self.job.task.policies:
            self.policy_replies = [*(it for it in self.policy_replies if it is not before), turn]
        return turn

    def keep(self, replies: list[Reply]) -> list[Reply]:
        """Names one call's replies, as a group."""
        group = self.next_group()
        for index, reply in enumerate(replies):
            reply.group, reply.id = group, f"{self.episode_id}/{group}.{index}"
        if replies[0].model in self.job.task.policies:
            self.policy_replies += replies
        elif not replies[0].model.endswith(START):
            self.answers += len(replies)
        return replies

    def _require(self, name: str) -> None:
        settings = self.settings
        if name.endswith(START) and name not in settings.models:
            raise UsageError(f'ctx.model("{name}") needs "{name}" among the task\'s `judges`, so that it is kept.')
        if not settings.has_model(name):
            known = [it for it in settings.models if settings.has_model(it)]
            hint = "" if name in settings.models else f" {did_you_mean(name, known)}"
            raise UsageError(f'The task uses the model "{name}". Set models.{name}.path or models.{name}.url.{hint}')
