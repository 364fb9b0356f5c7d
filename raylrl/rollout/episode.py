"""What one episode has done so far: its replies, its seeds, and its use of each model."""

import asyncio
import itertools
from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import Any

from raylrl.cluster.balancer import Affinity
from raylrl.cluster.replica import Stub
from raylrl.config.models import START
from raylrl.errors import UsageError
from raylrl.records import Reply, Usage, derive_seed
from raylrl.rollout.pool_client import PoolClient
from raylrl.tasks.job import Job
from raylrl.tasks.verdict_cache import VerdictCache

NO_STEP = 0
OF_WHOLE_TRAJECTORIES = ("reward", "credit", "dropped")


class EpisodeState:
    def __init__(self, job: Job, pools: PoolClient, episode_id: str, *, is_eval: bool = False) -> None:
        self.job, self.settings, self.pools = job, job.settings, pools
        self.episode_id, self.is_eval = episode_id, is_eval
        self.truncates_on_overflow = False
        """Whether a trajectory that fills its context just ends, as the task does not handle that error."""
        self.counts: Counter[str] = Counter()
        self.usage: dict[str, Usage] = defaultdict(Usage, {"judge": Usage()} if job.settings.has_model("judge") else {})
        self.cached_tokens, self.prefill_tokens = Counter[str](), Counter[str]()
        self.policy_replies: list[Reply] = []
        self.answers = 0
        self.verdicts = VerdictCache({})
        """Those of hosted judges. A remote judge's client has a cache for the whole run."""
        self.rl_step = NO_STEP
        """The RL step that will train on the episode. Where pools take turns on GPUs, the earliest step goes first."""
        self._groups = itertools.count()
        self._asked: Counter[int] = Counter()
        self._branches: Counter[Reply] = Counter()
        self._affinities: dict[str, Affinity] = defaultdict(Affinity)
        # One at a time, an episode's calls return in the order that its code made them.
        self._call_lock = asyncio.Lock() if job.settings.deterministic else nullcontext()

    def service(self, pool: str, *, load: int = 1, slots: int = 1, is_sticky: bool = False) -> Any:
        """A stub for the pool's service. Sticky requests all go to one replica, which has their prefix cached."""

        async def send(method: str, arguments: tuple[Any, ...]) -> Any:
            affinity, request = self._affinities[pool] if is_sticky else None, f"{method} for episode {self.episode_id}"
            async with self._call_lock:
                return await self.pools.call(
                    pool,
                    method,
                    arguments,
                    load=load,
                    slots=slots,
                    affinity=affinity,
                    request=request,
                    step=self.rl_step,
                )

        return Stub(send)

    def next_seed(self, *call: object) -> int:
        """The seed depends on what is asked, not on the order in which a task's concurrent calls happen to run."""
        key = derive_seed(*call)
        self._asked[key] += 1
        return derive_seed(self.settings.seed, self.episode_id, key, self._asked[key])

    def next_group(self) -> str:
        return str(next(self._groups))

    def add_group(self, replies: list[Reply]) -> list[Reply]:
        """Gives one call's replies their ids and a group of their own. Returns them."""
        group = self.next_group()
        for index, reply in enumerate(replies):
            reply.group, reply.id = group, f"{self.episode_id}/{group}.{index}"
        if replies[0].model in self.job.task.policies:
            self.policy_replies += replies
        elif not replies[0].model.endswith(START):
            self.answers += len(replies)
        return replies

    def add_turn(self, before: Reply, turn: Reply) -> Reply:
        """Makes `turn` stand for the trajectory, in the place of `before`. Returns it."""
        self._branches[before] += 1
        turn.id, turn.parent = f"{before.id}+{self._branches[before]}", before.id
        turn.group, turn.earlier = before.group, before.turns
        if turn.model in self.job.task.policies:
            self.policy_replies = [*(it for it in self.policy_replies if it is not before), turn]
        return turn


def refuse_idle_fields(reply: Reply, row_id: str) -> None:
    """Raises if the task has set something on a returned reply that training would ignore."""
    for number, turn in enumerate(reply.earlier):
        for name in OF_WHOLE_TRAJECTORIES:
            if getattr(turn, name) is not None:
                raise UsageError(
                    f"On row {row_id}, the task set `{name}` on reply.earlier[{number}], an earlier turn of a "
                    f"trajectory. A trajectory is trained as a whole, so set `{name}` only on the reply that `extend` "
                    "or `act` returned last. To score each turn by itself, sample it with `continue_from`."
                )
    if any(turn.advantage is not None for turn in reply.turns):
        raise UsageError(
            f"On row {row_id}, the task set a reply's `advantage`, which raylrl computes. Set its `credit`, which the "
            "advantage is computed from, or give advantage.custom a function of your own."
        )
    has_cause = any(turn.dropped or turn.failure or turn.judge_failure for turn in reply.turns)
    if reply.credit is not None and reply.reward is None and not has_cause:
        raise UsageError(
            f"On row {row_id}, the task set a reply's `credit` and no `reward`, which leaves the reply unscored. "
            "Set its `reward` too, or neither."
        )


def gather_from_earlier_turns(reply: Reply, row_id: str) -> None:
    """Checks a returned reply, and gives it what was recorded on its earlier turns."""
    refuse_idle_fields(reply, row_id)
    for turn in reversed(reply.earlier):
        reply.metrics = turn.metrics | reply.metrics
        reply.info = turn.info | reply.info
        reply.judge_failure = reply.judge_failure or turn.judge_failure
        if turn.failure != "timeout":  # The task caught that one, as it went on to a further turn.
            reply.failure = reply.failure or turn.failure
