"""The real checkpointer over real learners, all in the test's own process."""

from types import SimpleNamespace

from raylrl.checkpoints.manifest import Spent
from raylrl.learner.snapshot import restore, snapshot
from raylrl.recovery.budget import Budget
from raylrl.report.folder import RunFolder
from raylrl.report.output import Output
from raylrl.stages.checkpointer import Checkpointer
from raylrl.stages.history import History


class LocalLearner:
    """Stands where a `LearnerGroup` would."""

    is_idle, loss = True, None

    def __init__(self, trainer):
        self.trainer = trainer

    async def call(self, command, place, *arguments, deadline=None):
        if command == "save":
            self._write = snapshot(self.trainer.model, place)
        else:
            restore(self.trainer.model, place, arguments[0], with_reference=arguments[1])

    async def saved(self):
        return self._write()


def history_of(job, sources=()):
    """It has read the job's output, and holds no lease."""
    history = History(job, Output(job.settings, "test", may_resume=True), sources)
    history.budget, history.changes = Budget(job.settings.budget, Spent()), history.read()
    return history


def checkpointer_of(history, trainers):
    policies = [SimpleNamespace(name=name, learner=LocalLearner(it), kl_coef=0.0) for name, it in trainers.items()]
    folder = RunFolder(history.output.local)
    return Checkpointer(history, folder, policies), folder
