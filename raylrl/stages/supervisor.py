"""Runs beside a run's stages: it gives new engines their weights, tells of stalls, and saves before any stop."""

import asyncio
import math
import time
from collections.abc import Coroutine
from contextlib import nullcontext
from typing import Any

from raylrl.cluster.losses import draining_nodes, node_name
from raylrl.console import say
from raylrl.errors import BudgetSpent, NodeDraining, RoleLost, RunError
from raylrl.rollout.router import Status
from raylrl.stages.training import Training
from raylrl.waiting import stalls

LOOK_EVERY_S = 0.5


class Supervisor:
    def __init__(self, run: Training) -> None:
        self._run, self._budget, self._settings = run, run.history.budget, run.job.settings
        self._down_since: dict[str, float] = {}
        self._told_of_stalls_at = -math.inf
        self._draining = draining_nodes()
        self._unsynced: list[str] = []
        self._is_commit_wanted = False

    async def watch_over(self, stages: Coroutine[Any, Any, None]) -> None:
        tasks = [asyncio.create_task(it) for it in (stages, self._watch(), self._do_chores())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(it for it in tasks if it.done()).result()
        except (Exception, asyncio.CancelledError) as cause:  # The second is Ctrl-C or SIGTERM.
            async with self._run.checkpoints.turn if self._is_worth_a_wait(cause) else nullcontext():
                await _cancel(tasks)
                await self._run.checkpoints.save_what_can_be()
            raise
        finally:
            await _cancel(tasks)
            self._budget.add(gpus=0)

    def _is_worth_a_wait(self, cause: BaseException) -> bool:
        """Whether the step in hand, if there is one, should be finished."""
        if not self._run.is_loaded or (isinstance(cause, RoleLost) and not isinstance(cause, NodeDraining)):
            return False
        if isinstance(cause, Exception):
            return True
        if self._settings.checkpoint.every:
            say("Saving, after any step in hand. Ctrl-C stops at once.")
        return bool(self._settings.checkpoint.every)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            status, learners = await self._run.rollouts.status(), self._run.checkpoints.learners.values()
            self._unsynced = status.unsynced
            self._budget.add(gpus=status.gpus + sum(it.gpus for it in learners), judge_tokens=status.judge_tokens)
            for line in status.news:
                say(line)
            self._tell_of_stalls(status)
            self._watch_judges(status)
            if loss := next(filter(None, (it.loss for it in learners)), None):
                raise loss
            if self._run.history.lease.is_lost:
                self._run.history.lease.confirm()
            self._watch_nodes({node for it in learners for node in it.nodes})
            if (overrun := self._budget.overrun()) and not self._run.is_finishing:
                raise BudgetSpent(overrun)

    async def _do_chores(self) -> None:
        """Those that need the learners, and so wait for the step in hand."""
        while True:
            await asyncio.sleep(LOOK_EVERY_S / 5)
            if self._unsynced or self._is_commit_wanted:
                async with self._run.checkpoints.turn:
                    unsynced, self._unsynced = await self._run.rollouts.unsynced(), []
                    for policy in self._run.policies:
                        if policy.name in unsynced and policy.version is not None:
                            await policy.publish(policy.version)
                    if self._is_commit_wanted:
                        self._is_commit_wanted = False
                        await self._run.checkpoints.commit()

    def _tell_of_stalls(self, status: Status) -> None:
        stall_s = self._settings.timeouts.stall_s
        if (found := stalls(stall_s) + status.stalls) and time.monotonic() - self._told_of_stalls_at > stall_s:
            self._told_of_stalls_at = time.monotonic()
            say(f"The run is waiting. {' '.join(found)}")

    def _watch_judges(self, status: Status) -> None:
        models, limit_s, now = self._settings.models, self._settings.judge_outage_s, time.monotonic()
        policies = self._run.job.task.policies
        down = {name: it for name, it in status.troubles.items() if name in models and name not in policies}
        for name in self._down_since.keys() - down.keys():
            say(f"{name} answers again, after {now - self._down_since.pop(name):.0f} s.")
        for name, cause in down.items():
            if name not in self._down_since:
                say(f"{name} is down: {cause.rstrip('.')}. Episodes wait, and no step is taken.")
            if now - self._down_since.setdefault(name, now) > limit_s and models[name].url:
                raise RunError(f"{name} has been down for {limit_s:g} s (judge_outage_s): {cause.rstrip('.')}.")
        (self._run.judges_are_up.clear if down else self._run.judges_are_up.set)()

    def _watch_nodes(self, of_learners: set[str]) -> None:
        draining = draining_nodes() if self._settings.checkpoint.every else set()
        if leaving := draining & of_learners:
            raise NodeDraining(f"A learner's {node_name(min(leaving))} has had notice.")
        self._is_commit_wanted |= bool(draining - self._draining)  # Other nodes, such as ours, may follow it.
        self._draining = draining


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
