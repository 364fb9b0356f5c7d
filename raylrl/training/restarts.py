"""Starts the run again from its last checkpoint, after a failure that replacing a single actor cannot mend.

An *attempt* lasts from one start of the learners to the next failure, or to the run's end. A *role* is a group of
actors with one purpose, such as a model's learner. The *pools* are the roles that the task calls: the engines, the
judges that raylrl runs itself, and the sandboxes. The *main stage* is the run's last: RL, SFT or DPO. The
run's *budget* is the user's limit on what it may spend, such as hours or judges' tokens.

If a learner fails during the main stage and its node is still there, the pools stay up for the next attempt, as loading
them takes most of a start. After any other failure, every role starts anew.
"""

import asyncio
import shlex
from collections.abc import Callable, Coroutine
from typing import Any

from raylrl.cluster.nodes import is_node_lost
from raylrl.cluster.waiting import RetryBudget, gather_or_cancel
from raylrl.console import say
from raylrl.errors import (
    BudgetSpent,
    DamagedCheckpoint,
    LearnerFailure,
    NodeDraining,
    RoleFailure,
    RunError,
    first_sentence,
)
from raylrl.report.progress import Progress
from raylrl.report.report import Report
from raylrl.rollout.model_pools import ModelPools
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.checkpoints import MAIN_STAGE
from raylrl.store.run import Run
from raylrl.training.policies import Policies
from raylrl.training.policy import delete_merged_warmup_models
from raylrl.training.supervisor import Supervisor

TrainFunction = Callable[[Run, Rollouts, Policies, Report], Coroutine[Any, Any, None]]


async def run_with_restarts(run: Run, train: TrainFunction) -> None:
    """Calls `train` until it succeeds, the run's budget is spent, or the retries for its failures are used up."""
    retries = _Retries(run)
    pools: ModelPools | None = None
    keeps_pools = False
    with Progress() as progress:
        run.current_phase = lambda: progress.current_phase  # This is what `raylrl status` shows.
        try:
            while True:
                budget_overrun = run.budget.exceeded_limit_message()
                if budget_overrun:
                    _say_budget_is_spent(budget_overrun, run)
                    return
                if pools and not keeps_pools:
                    _stop_pools(pools, run)
                    pools = None
                if not pools:
                    # If a model behind a URL goes down, calls to it wait until it is back.
                    pools = ModelPools(run.job, run.job.roles, waits_out_outages=True)
                try:
                    await _attempt(run, train, pools, progress)
                    return
                except DamagedCheckpoint as damage:
                    run.skip_damaged_checkpoint(damage)
                    keeps_pools = False
                except RoleFailure as failure:
                    if not run.settings.checkpoint.every:  # There is nothing to start again from.
                        raise
                    keeps_pools = await _prepare_restart(run, failure, retries, pools)
        finally:
            if pools:
                _stop_pools(pools, run)


class _Retries:
    """Counts the failures since the last checkpoint.

    Each new checkpoint renews the retries, so only a failure that keeps the run from its next checkpoint ends the run.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._resume_point: str | None = None  # For example, "checkpoint step-000012".
        self._retries_left = RetryBudget(0, 0)  # The first failure replaces this, as there is no resume point yet.
        self.failures_since_checkpoint = 0

    def spend(self, failure: RoleFailure, *, has_lost_node: bool) -> None:
        """Counts `failure`, and raises if no retry is left for it. Lost nodes have retries of their own."""
        recovery = self._run.settings.recovery
        if self._resume_point != self._run.resume_point():
            self._resume_point = self._run.resume_point()
            self._retries_left = RetryBudget(recovery.retries, recovery.node_retries)
            self.failures_since_checkpoint = 0
        self.failures_since_checkpoint += 1
        if not self._retries_left.spend(is_node_lost=has_lost_node):
            setting = "recovery.node_retries" if has_lost_node else "recovery.retries"
            message = f"The run does not get past {self._resume_point}, and {setting} are spent. {failure}"
            raise RunError(message) from None


async def _prepare_restart(run: Run, failure: RoleFailure, retries: _Retries, pools: ModelPools) -> bool:
    """Spends a retry on `failure`, and tells the user. Returns whether the pools stay up for the next attempt."""
    has_lost_node = await _has_lost_node(failure)
    retries.spend(failure, has_lost_node=has_lost_node)
    # A learner that has lost its node may find room only if all roles are placed anew. If a learner fails a second
    # time, a pool that stayed up may be the cause, for example by using up the memory of the learner's node.
    is_first_learner_failure = isinstance(failure, LearnerFailure) and retries.failures_since_checkpoint == 1
    keeps_pools = False
    if is_first_learner_failure and not has_lost_node and _resumes_in_main_stage(run):
        keeps_pools = await pools.prepare_for_restart()  # False if a handover of shared GPUs has failed.
    restarted_roles = "The learners" if keeps_pools else "All roles"
    say(f"{first_sentence(failure)} {restarted_roles} start again from {run.resume_point()}.")
    return keeps_pools


async def _has_lost_node(failure: RoleFailure) -> bool:
    """Returns whether a node of the failed role is gone, or is about to go."""
    if isinstance(failure, NodeDraining):
        return True
    are_nodes_lost = await gather_or_cancel(is_node_lost(node) for node in failure.nodes)
    return any(are_nodes_lost)


def _resumes_in_main_stage(run: Run) -> bool:
    """Returns whether the last checkpoint is past the earlier stages, which change the weights that the pools load."""
    return run.last_checkpoint is not None and run.last_checkpoint.state.stage == MAIN_STAGE


def _stop_pools(pools: ModelPools, run: Run) -> None:
    try:
        pools.stop_all()
    finally:
        # These are copies of the models with the LoRA adapter of the supervised warm-up merged in. They can go only
        # once the engines that loaded them have stopped.
        delete_merged_warmup_models(run)


async def _attempt(run: Run, train: TrainFunction, pools: ModelPools, progress: Progress) -> None:
    """Trains from the last checkpoint. The learners, the rollout workers and every episode begin and end in here."""
    run.rewind_state()
    await run.output.check_seen_by_all_nodes()
    report = Report(run, progress)
    async with (
        Rollouts(run.job, pools_of_run=pools) as rollouts,
        Policies(run, rollouts, report) as policies,
    ):
        try:
            supervisor = Supervisor(run, rollouts, policies)
            await supervisor.supervise(train(run, rollouts, policies, report))
        except BudgetSpent as overrun:
            await policies.finish()  # This saves a checkpoint and, in the main stage, the final models.
            _say_budget_is_spent(str(overrun), run)
        except Exception as error:
            will_restart = isinstance(error, RoleFailure) and run.settings.checkpoint.every
            has_unsaved_steps = report.steps_done and not run.is_step_saved
            if has_unsaved_steps and not will_restart and policies.checkpointer.can_save:
                await policies.export()  # Otherwise the learners' work would be lost.
            # `is_started` is true once the learners and all pools have loaded their models.
            if isinstance(error, RoleFailure) and error.happened_in_learner and policies.is_started:
                raise LearnerFailure(error) from None  # After this kind of failure, the pools may stay up.
            raise
        except asyncio.CancelledError:
            # `ray job stop` kills the driver after three seconds, and stopping the roles may take that long. So the
            # upload of the run folder to its bucket begins first.
            run.output.begin_last_upload()
            raise


def _say_budget_is_spent(overrun: str, run: Run) -> None:
    """Says which limit was reached and, if the run has no final models yet, how to get its weights."""
    say(overrun)
    if run.last_checkpoint and not run.is_exported():
        say(f"For the weights of {run.resume_point()}: raylrl export {shlex.quote(run.output.destination)}")
