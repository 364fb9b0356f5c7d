"""Runs beside training. It notices failures, gives new engines their weights, and saves before any stop."""

import asyncio
import math
import time
from collections.abc import Coroutine
from contextlib import nullcontext
from typing import Any

from raylrl.cluster.nodes import draining_nodes, node_name
from raylrl.cluster.waiting import stalls
from raylrl.console import say
from raylrl.errors import BudgetSpent, NodeDraining, RoleFailure
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.training.policies import Policies

WATCH_EVERY_S, SYNC_POLL_S = 0.5, 0.1


class Supervisor:
    def __init__(self, run: Run, rollouts: Rollouts, policies: Policies) -> None:
        self._run, self._rollouts, self._policies, self._checkpointer = run, rollouts, policies, policies.checkpointer
        self._reported_stalls_at = -math.inf
        self._draining = draining_nodes()
        self._wants_checkpoint = False

    async def supervise(self, training: Coroutine[Any, Any, None]) -> None:
        tasks = [asyncio.create_task(it) for it in (training, self._watch(), self._work_between_steps())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(it for it in tasks if it.done()).result()
        except (Exception, asyncio.CancelledError) as cause:  # The second is Ctrl-C or SIGTERM.
            async with self._checkpointer.lock if self._should_finish_step(cause) else nullcontext():
                await _cancel(tasks)
                await self._checkpointer.save_before_stop()
            raise
        finally:
            await _cancel(tasks)
            self._run.budget.add(gpus=0, judge_tokens=self._rollouts.take_judge_tokens())

    def _should_finish_step(self, cause: BaseException) -> bool:
        """Whether a step in progress is waited for before the run stops. After a role's failure it might never end."""
        if not self._policies.is_started or (isinstance(cause, RoleFailure) and not isinstance(cause, NodeDraining)):
            return False
        if isinstance(cause, Exception):
            return True
        if self._run.settings.checkpoint.every:
            say("Saving, after any step in progress. Ctrl-C stops at once.")
        return bool(self._run.settings.checkpoint.every)

    async def _watch(self) -> None:
        run, rollouts = self._run, self._rollouts
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            learners = self._policies.learners().values()
            run.budget.add(
                gpus=rollouts.gpus + sum(it.gpus for it in learners), judge_tokens=rollouts.take_judge_tokens()
            )
            self._report_stalls()
            rollouts.check()
            if failure := next(filter(None, (it.failure for it in learners)), None):
                raise failure
            if run.lock.is_lost:
                run.lock.confirm()  # It raises, and names the cause.
            self._check_draining({node for it in learners for node in it.nodes})
            if (overrun := run.budget.overrun()) and not self._policies.is_finishing:
                raise BudgetSpent(overrun)

    async def _work_between_steps(self) -> None:
        """A sync for an engine that joins or leaves, and a checkpoint out of turn, both need idle learners."""
        while True:
            await asyncio.sleep(SYNC_POLL_S)
            if self._wants_checkpoint or any(it.wants_sync for it in self._policies):
                async with self._checkpointer.lock:
                    for policy in (it for it in self._policies if it.wants_sync):
                        await policy.sync_weights(policy.version or 0)
                    if self._wants_checkpoint:
                        self._wants_checkpoint = False
                        await self._checkpointer.begin_save()

    def _report_stalls(self) -> None:
        stall_s = self._run.settings.timeouts.stall_s
        self._run.stalls = found = stalls(stall_s) + self._rollouts.stalls()
        if found and time.monotonic() - self._reported_stalls_at > stall_s:
            self._reported_stalls_at = time.monotonic()
            say(f"The run is waiting. {' '.join(found)}")

    def _check_draining(self, learner_nodes: set[str]) -> None:
        """A node drains after notice of a pre-emption. Others may follow it, so the run takes a checkpoint."""
        draining = draining_nodes() if self._run.settings.checkpoint.every else set()
        if leaving := draining & learner_nodes:
            raise NodeDraining(f"A learner's {node_name(min(leaving))} is about to be preempted.")
        self._wants_checkpoint |= bool(draining - self._draining)
        self._draining = draining


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
