"""The parts of an RL step, each with its bookkeeping. `raylrl.run` puts them in order."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from raylrl.data.order import shuffled_batches
from raylrl.errors import RunError
from raylrl.records import Episode
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.failures import rank_failures, score_cut_short_groups
from raylrl.rollout.outage import OutageWatch
from raylrl.rollout.refill import Refill
from raylrl.stages.dataset import Dataset
from raylrl.stages.evaluation import evaluate, reward_to_rank_by
from raylrl.stages.training import Training
from raylrl.waiting import all_of


class Steps:
    def __init__(self, run: Training, data: Dataset) -> None:
        self._run, self._data, self._settings = run, data, run.job.settings
        self.done, self._rows = run.checkpoints.state.step, run.checkpoints.state.rows_trained
        self._watch = OutageWatch(self._settings)
        self._refill = Refill(self._settings, run.job.task.policies, data.train, run.rollouts.rollout)
        self._outage: str | None = None
        self._figures: dict[str, float | None] = {}

    def buffer(self) -> Buffer:
        settings, data = self._settings, self._data
        self._run.report.start_clock()
        batches = shuffled_batches(
            data.train, settings.batch.prompts, data.rows_to_train, settings.seed, skip=self._rows
        )
        return Buffer(
            batches, self._refill.fill, settings.staleness, done=self.done, in_lockstep=settings.deterministic
        )

    async def take(self, buffer: Buffer, step: int) -> list[Episode]:
        run = self._run
        run.report.add([run.rollouts.scaling.step_begins(steps_left=self._data.steps - step + 1)])
        with run.report.timed("Sampling and judging", "time/wait_s"):
            episodes = await buffer.take()
            await run.judges_are_up.wait()
        self._rows = min(self._rows + self._settings.batch.prompts, self._data.rows_to_train)
        return episodes

    async def learn(self, episodes: list[Episode], step: int) -> None:
        """There is no update while the judge gives no usable verdict."""
        run, self._outage = self._run, self._watch.cause(episodes)
        if self._outage:
            run.report.held_back(step, episodes, self._outage)
            return
        if not self._settings.has_token_advantages:
            score_cut_short_groups(episodes)
        rank_failures(episodes)
        with run.report.timed("Learning", "time/learn_s"), run.rollouts.scaling.learning():
            run.report.add(await all_of(policy.learn(episodes, step, self._data.steps) for policy in run.policies))

    async def publish_if_due(self, step: int) -> None:
        run, settings = self._run, self._settings
        # A resumed run's engines start from the checkpoint's weights, so this run's get those too.
        if step % settings.sync.every == 0 or self._data.is_evaluated(step, settings) or run.checkpoints.is_due(step):
            with run.report.timed("Sending weights", "time/sync_s"), run.rollouts.scaling.learning():
                run.report.add(await all_of(policy.publish(step) for policy in run.policies))

    @asynccontextmanager
    async def recorded(self, episodes: list[Episode], step: int) -> AsyncIterator[None]:
        """However this context ends: the update is made, and a failed sync must not cost it."""
        run = self._run
        try:
            yield
            run.report.add_busy_spans(await run.rollouts.busy_spans())
        finally:
            self._figures = run.report.step(step, episodes)
            if not self._outage:  # Or else a resumed run issues these rows again.
                entropies = run.guards.note_entropies(self._figures)
                streaks = run.guards.streaks_after(self._figures, episodes)
                run.checkpoints.advance(step=step, rows_trained=self._rows, first_entropies=entropies, streaks=streaks)

    def end_if_stuck(self, episodes: list[Episode], step: int) -> None:
        self._watch.end_if_lasting(at_last_step=step == self._data.steps)
        self._refill.end_if_fruitless(episodes)
        try:
            self._run.guards.check(self._figures, episodes, steps=self._data.steps)
        except RunError as error:
            if name := self._run.history.shelf.last_healthy():
                raise RunError(f"{error} Checkpoint {name}, from before any such sign, is kept.") from None
            raise

    async def evaluate_if_due(self, step: int) -> None:
        run, state = self._run, self._run.checkpoints.state
        if self._data.is_evaluated(step, self._settings) and not (state.step == step and state.is_evaluated):
            figures, episodes = await evaluate(run.job, run.rollouts, self._data.eval, run.report.progress)
            run.report.evaluation(step, figures, episodes)
            if run.checkpoints.state.step == step:
                await run.checkpoints.evaluated(reward_to_rank_by(figures, episodes))

    def finish(self) -> None:
        if self._run.checkpoints.state.step < self._data.steps:  # The last ones made no update.
            self._run.checkpoints.advance(step=self._data.steps, rows_trained=self._rows, is_evaluated=True)
