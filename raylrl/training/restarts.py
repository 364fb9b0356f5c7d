"""Starts every role again from the last checkpoint, when one fails that cannot be replaced alone, such as a learner."""

import asyncio
import shlex
from collections.abc import Callable, Coroutine
from typing import Any

from raylrl.cluster.nodes import is_node_lost
from raylrl.cluster.waiting import RetryBudget, gather_or_cancel
from raylrl.console import say
from raylrl.errors import BudgetSpent, DamagedCheckpoint, NodeDraining, RoleFailure, RunError, first_sentence
from raylrl.report.progress import Progress
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.training.policies import Policies
from raylrl.training.supervisor import Supervisor

Train = Callable[[Run, Rollouts, Policies, Report], Coroutine[Any, Any, None]]


async def run_with_restarts(run: Run, train: Train) -> None:
    """Each new checkpoint renews the retries, so only a failure that keeps the run from its next one ends it."""
    recovery, reached, retries = run.settings.recovery, None, RetryBudget(0, 0)
    with Progress() as progress:
        run.doing = lambda: progress.doing
        while not (overrun := run.budget.overrun()):
            try:
                return await _attempt(run, train, progress)
            except DamagedCheckpoint as error:
                run.skip_damaged_checkpoint(error)
            except RoleFailure as error:
                if not run.settings.checkpoint.every:
                    raise
                if reached != run.resume_point():
                    reached, retries = run.resume_point(), RetryBudget(recovery.retries, recovery.node_retries)
                is_lost = isinstance(error, NodeDraining) or any(await gather_or_cancel(map(is_node_lost, error.nodes)))
                if not retries.spend(is_node_lost=is_lost):
                    setting = "recovery.node_retries" if is_lost else "recovery.retries"
                    raise RunError(f"The run does not get past {reached}, and {setting} are spent. {error}") from None
                say(f"{first_sentence(error)} All roles start again from {reached}.")
        _say_budget_is_spent(overrun, run)


async def _attempt(run: Run, train: Train, progress: Progress) -> None:
    """Every role begins and ends within this."""
    run.rewind()
    await run.output.check_seen_by_all_nodes()
    report = Report(run, progress)
    async with (
        Rollouts(run.job, trained=run.job.task.policies, is_training=True) as rollouts,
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
            raise
        except asyncio.CancelledError:  # `ray job stop` leaves three seconds, which stopping the roles may use up.
            run.output.begin_last_upload()
            raise


def _say_budget_is_spent(overrun: str, run: Run) -> None:
    say(overrun)
    if run.last_checkpoint and not run.is_exported():
        say(f"For the weights of {run.resume_point()}: raylrl export {shlex.quote(run.output.destination)}")
