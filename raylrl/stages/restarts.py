"""Starts every role again from the last checkpoint, when one is lost that cannot be replaced alone."""

import asyncio
import shlex
from collections.abc import Callable, Coroutine
from typing import Any

from raylrl.cluster.losses import is_node_lost
from raylrl.console import say
from raylrl.errors import BudgetSpent, DamagedCheckpoint, NodeDraining, RoleLost, RunError, first_sentence
from raylrl.job import Job
from raylrl.recovery.retries import Retries
from raylrl.report.progress import Progress
from raylrl.stages.history import History
from raylrl.stages.supervisor import Supervisor
from raylrl.stages.training import Training, training
from raylrl.waiting import all_of

Stages = Callable[[Training], Coroutine[Any, Any, None]]


async def see_through(job: Job, history: History, stages: Stages) -> None:
    """Each new checkpoint renews the retries, so only a fault that keeps the run from its next one ends it."""
    recovery, reached, retries = job.settings.recovery, None, Retries(0, 0)
    with Progress() as progress:
        while not (overrun := history.budget.overrun()):
            try:
                return await _attempt(job, history, stages, progress)
            except DamagedCheckpoint as error:
                history.pass_over(error)
            except RoleLost as error:
                if not job.settings.checkpoint.every:
                    raise
                if reached != history.reached():
                    reached, retries = history.reached(), Retries(recovery.retries, recovery.node_retries)
                is_lost = isinstance(error, NodeDraining) or any(await all_of(map(is_node_lost, error.nodes)))
                if not retries.spend(is_node_lost=is_lost):
                    setting = "recovery.node_retries" if is_lost else "recovery.retries"
                    raise RunError(f"The run does not get past {reached}, and {setting} are spent. {error}") from None
                say(f"{first_sentence(error)} All roles start again from {reached}.")
        _say_spent(overrun, history)


def _say_spent(overrun: str, history: History) -> None:
    say(overrun)
    if history.last and not history.is_exported():
        say(f"For the weights of {history.reached()}: raylrl export {shlex.quote(history.output.place)}")


async def _attempt(job: Job, history: History, stages: Stages, progress: Progress) -> None:
    async with training(job, history, progress) as run:
        try:
            await Supervisor(run).watch_over(stages(run))
        except BudgetSpent as cause:
            await run.finish()
            _say_spent(str(cause), history)
        except Exception as cause:
            is_over = not (isinstance(cause, RoleLost) and job.settings.checkpoint.every)
            if is_over and run.checkpoints.is_unsaved and run.checkpoints.can_save and run.report.steps_done:
                await run.export()  # Or the learners' work would be lost.
            raise
        except asyncio.CancelledError:  # `ray job stop` leaves three seconds, which stopping the roles may use up.
            history.output.begin_last_upload()
            raise
