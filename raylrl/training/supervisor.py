"""Runs beside training. It notices failures, gives new engines their weights, and saves before any stop.

Whoever commands the learners holds the checkpointer's lock. So taking that lock waits for a step in progress to end.

A *role* is a group of actors with one purpose, such as a model's learner or engines. A node is *draining* if the cloud
is about to take it back. The run's *budget* counts what it has spent, such as GPU time and judges' tokens.
"""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import Any

from raylrl.cluster.nodes import draining_nodes, node_name
from raylrl.cluster.waiting import describe_stalls
from raylrl.console import say
from raylrl.errors import BudgetSpent, NodeDraining, RoleFailure
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.training.policies import Policies

WATCH_EVERY_S = 0.5
SYNC_POLL_S = 0.1


class Supervisor:
    """Watches over one attempt at a run, which lasts until the run ends or must restart."""

    def __init__(self, run: Run, rollouts: Rollouts, policies: Policies) -> None:
        self._run = run
        self._rollouts = rollouts
        self._policies = policies
        self._checkpointer = policies.checkpointer
        self._reported_stalls_at = -math.inf
        self._known_draining_nodes = draining_nodes()
        self._wants_checkpoint = False

    async def supervise(self, training: Coroutine[Any, Any, None]) -> None:
        """Runs `training` to its end. If it fails, or a role does, this saves what can be saved and then raises."""
        tasks = [
            asyncio.create_task(training),
            asyncio.create_task(self._watch()),
            asyncio.create_task(self._work_between_steps()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            first_ended = next(task for task in tasks if task.done())
            first_ended.result()  # This raises the task's error. Only `training` can end without one.
        except (Exception, asyncio.CancelledError) as cause:  # A cancellation comes from Ctrl-C or SIGTERM.
            if self._should_finish_step(cause):
                async with self._checkpointer.lock:
                    await self._stop_and_save(tasks)
            else:
                await self._stop_and_save(tasks)
            raise
        finally:
            await _cancel(tasks)
            # From now on the run holds no GPUs. `take_frozen_model_tokens` returns the tokens used since its last call.
            self._run.budget.record_usage(gpus_held=0, judge_tokens=self._rollouts.take_frozen_model_tokens())

    async def _stop_and_save(self, tasks: list[asyncio.Task[None]]) -> None:
        await _cancel(tasks)
        await self._checkpointer.save_before_stop()

    def _should_finish_step(self, cause: BaseException) -> bool:
        """Returns whether to wait for a step in progress before the run stops because of `cause`."""
        if not self._policies.is_started:  # The models are still loading, so no step is in progress.
            return False
        if isinstance(cause, RoleFailure):
            # After a role has failed, the step might never end. On a node that is only draining, it still can.
            return isinstance(cause, NodeDraining)
        if isinstance(cause, Exception):
            return True
        # The user has stopped the run. Waiting is worth it only if the step can then be saved.
        if not self._run.settings.checkpoint.every:
            return False
        say("Saving, after any step in progress. Ctrl-C stops at once.")
        return True

    async def _watch(self) -> None:
        """Counts what the run spends, and raises as soon as something means that it must stop or restart."""
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            learners = list(self._policies.learners().values())
            gpus_held = self._rollouts.reserved_gpu_count + sum(learner.gpus for learner in learners)
            self._run.budget.record_usage(gpus_held=gpus_held, judge_tokens=self._rollouts.take_frozen_model_tokens())
            self._report_stalls()

            self._rollouts.raise_if_failed()  # A role may have no actor left, or a judge may have been down too long.
            learner_nodes = set()
            for learner in learners:
                if learner.failure:
                    raise learner.failure
                learner_nodes.update(learner.nodes)
            if self._run.lock.is_lost:  # Another process has taken over the run folder.
                self._run.lock.check_still_held()  # This raises, and names the cause.
            self._check_draining(learner_nodes)
            budget_overrun = self._run.budget.exceeded_limit_message()
            # `is_finishing` means that the last checkpoint and the export have begun. Those are not interrupted.
            if budget_overrun and not self._policies.is_finishing:
                raise BudgetSpent(budget_overrun)

    async def _work_between_steps(self) -> None:
        """Does what needs idle learners: a sync for an engine that joins or leaves, and an unscheduled checkpoint.

        An engine can join or leave only during a sync, which is when the learner's connections to engines are rebuilt.
        """
        while True:
            await asyncio.sleep(SYNC_POLL_S)
            wants_sync = any(policy.has_engine_awaiting_sync for policy in self._policies)
            if not (wants_sync or self._wants_checkpoint):
                continue
            async with self._checkpointer.lock:
                for policy in self._policies:
                    if policy.has_engine_awaiting_sync:
                        # The weights are sent under the version number that the other engines already have.
                        await policy.sync_weights(version=policy.weights_version or 0)
                if self._wants_checkpoint:
                    self._wants_checkpoint = False
                    await self._checkpointer.begin_save()

    def _report_stalls(self) -> None:
        """Tells the user which roles have not answered for `timeouts.stall_s`, at most once in that time."""
        stall_s = self._run.settings.timeouts.stall_s
        # These describe the driver's own long waits, and then those of the rollout workers.
        stall_sentences = describe_stalls(stall_s) + self._rollouts.describe_stalls()
        self._run.stall_messages = stall_sentences
        if stall_sentences and time.monotonic() - self._reported_stalls_at > stall_s:
            self._reported_stalls_at = time.monotonic()
            say(f"The run is waiting. {' '.join(stall_sentences)}")

    def _check_draining(self, learner_nodes: set[str]) -> None:
        """Raises if a learner's node is draining, so that the run saves and restarts on other nodes.

        If any other node begins to drain, the run takes a checkpoint, as more nodes may follow it.
        """
        if not self._run.settings.checkpoint.every:  # Without checkpoints, there is no way to act on the warning.
            return
        draining = draining_nodes()
        draining_learner_nodes = draining & learner_nodes
        if draining_learner_nodes:
            raise NodeDraining(f"A learner's {node_name(min(draining_learner_nodes))} is about to be preempted.")
        if draining - self._known_draining_nodes:
            self._wants_checkpoint = True
        self._known_draining_nodes = draining


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    """Cancels `tasks`, and waits until they have ended. Their errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
