"""Starts the run again from its last checkpoint, after a failure that replacing a replica cannot mend.

If a learner fails during RL and its node is still there, the engines and hosted judges stay up, as loading them takes
most of a start. After any other failure, every role starts anew.
"""

import asyncio
import shlex
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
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
from raylrl.store.checkpoints import RL
from raylrl.store.run import Run
from raylrl.training.policies import Policies
from raylrl.training.policy import remove_merged_models
from raylrl.training.supervisor import Supervisor

Train = Callable[[Run, Rollouts, Policies, Report], Coroutine[Any, Any, None]]


async def run_with_restarts(run: Run, train: Train) -> None:
    """Each new checkpoint renews the retries, so only a failure that keeps the run from its next one ends it."""
    recovery, reached, retries = run.settings.recovery, None, RetryBudget(0, 0)
    with Progress() as progress, ExitStack() as held:
        run.doing, pools = lambda: progress.doing, None
        while not (overrun := run.budget.overrun()):
            if not pools:
                held.close()
                pools = ModelPools(run.job, run.job.task.policies, waits_out_outages=True)
                held.callback(remove_merged_models, run)  # Only after the engines that loaded them have stopped.
                held.callback(pools.stop_all)
            try:
                return await _attempt(run, train, pools, progress)
            except DamagedCheckpoint as error:
                run.skip_damaged_checkpoint(error)
                pools = None
            except RoleFailure as error:
                if not run.settings.checkpoint.every:
                    raise
                if is_first := reached != run.resume_point():
                    reached, retries = run.resume_point(), RetryBudget(recovery.retries, recovery.node_retries)
                is_lost = isinstance(error, NodeDraining) or any(await gather_or_cancel(map(is_node_lost, error.nodes)))
                if not retries.spend(is_node_lost=is_lost):
                    setting = "recovery.node_retries" if is_lost else "recovery.retries"
                    raise RunError(f"The run does not get past {reached}, and {setting} are spent. {error}") from None
                # Without its node, a learner may fit only if all roles are placed anew. If it fails again, a role that
                # stayed up may be the cause, such as one that has taken its node's memory.
                may_keep = isinstance(error, LearnerFailure) and is_first and not is_lost and _is_in_rl(run)
                if not (may_keep and await pools.ready_for_restart()):
                    pools = None
                say(f"{first_sentence(error)} {'The learners' if pools else 'All roles'} start again from {reached}.")
        _say_budget_is_spent(overrun, run)


def _is_in_rl(run: Run) -> bool:
    """By its last checkpoint. The stages before RL change which weights the pools load."""
    return bool(run.last_checkpoint and run.last_checkpoint.state.stage == RL)


async def _attempt(run: Run, train: Train, pools: ModelPools, progress: Progress) -> None:
    """The learners and the rollout workers begin and end within this, and so does every episode."""
    run.rewind()
    await run.output.check_seen_by_all_nodes()
    report = Report(run, progress)
    async with (
        Rollouts(run.job, pools_of_run=pools) as rollouts,
        Policies(run, rollouts, report) as policies,
    ):
        try:
            await Supervisor(run, rollouts, policies).supervise(train(run, rollouts, policies, report))
        except BudgetSpent as cause:
            await policies.finish()
            _say_budget_is_spent(str(cause), run)
        except Exception as cause:
            will_restart = isinstance(cause, RoleFailure) and run.settings.checkpoint.every
            if not (will_restart or run.is_saved) and policies.checkpointer.can_save and report.steps_done:
                await policies.export()  # Or the learners' work would be lost.
            if isinstance(cause, RoleFailure) and policies.is_started and _is_of_a_learner(cause, policies):
                raise LearnerFailure(cause) from None
            raise
        except asyncio.CancelledError:  # `ray job stop` leaves three seconds, which stopping the roles may use up.
            run.output.begin_last_upload()
            raise


def _is_of_a_learner(failure: RoleFailure, policies: Policies) -> bool:
    return any(it.role == failure.role for it in policies.learners().values())


def _say_budget_is_spent(overrun: str, run: Run) -> None:
    say(overrun)
    if run.last_checkpoint and not run.is_exported():
        say(f"For the weights of {run.resume_point()}: raylrl export {shlex.quote(run.output.destination)}")
