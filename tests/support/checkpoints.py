"""The real checkpointer over real learners, all in the test's own process."""

from raylrl.learner.snapshot import restore_checkpoint, take_snapshot
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.output import Output
from raylrl.store.run import Run


class LocalLearner:
    """Stands where a `LearnerGroup` would."""

    is_ready = True

    def __init__(self, trainer):
        self.trainer = trainer

    async def begin_save(self, place, learners):
        self._write = take_snapshot(self.trainer.model, place)

    async def wait_until_saved(self):
        return self._write()

    async def restore(self, place, saved, with_reference):
        restore_checkpoint(self.trainer.model, place, saved, with_reference=with_reference)


def run_of(job, sources=()):
    """It has read the job's output, and holds no lock."""
    run = Run(
        job,
        Output(job.settings, "test", may_resume=True),
        {source.setting_key: source.rows_digest for source in sources},
    )
    run.changes = run.rewind_to_latest_checkpoint()
    return run


def checkpointer_of(run, trainers):
    learners = {name: LocalLearner(trainer) for name, trainer in trainers.items()}
    return Checkpointer(run, lambda: learners)
