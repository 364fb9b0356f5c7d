"""The parts of an RL step, with their bookkeeping. The loop that calls them is `raylrl.run.train_rl`.

An *outage* is a step in which the judge gave no usable verdict at all. Such a step is logged, but trains nothing, and
the run's state does not advance. So a run that stops during an outage resumes from before the outage.

The *buffer* hands out each step's episodes, and may sample them ahead of the step. The *guards* watch for signs that
training is going nowhere. The *policies* are the trained models, and their weights' *version* is their count of steps.
The buffer's `resume_state` says how far through the rows the run has come.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self

from raylrl.records import Episode
from raylrl.report.report import Report
from raylrl.rollout.buffer import Buffer
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.dataset import Dataset
from raylrl.store.run import Run
from raylrl.training.batches import batches_with_advantages
from raylrl.training.evaluation import checkpoint_ranking_value, evaluate
from raylrl.training.guards import Guards
from raylrl.training.policies import Policies


class RlStage:
    """The RL stage of a run. As a context manager, it starts and stops the autoscaling of actors and the buffer."""

    def __init__(self, run: Run, data: Dataset, rollouts: Rollouts, policies: Policies, report: Report) -> None:
        self._run = run
        self._data = data
        self._rollouts = rollouts
        self._policies = policies
        self._report = report
        self._guards = Guards(run.settings, run.state, data.steps, run.checkpoints)
        # `rows_to_train` is how many rows the stage takes, over all epochs.
        self._buffer = Buffer(rollouts, data.train, data.rows_to_train, run.state)
        self._exit_stack = ExitStack()
        self._step_metrics: dict[str, float] = {}
        self._is_update_done = False  # Whether the present step's update has ended, or was skipped for an outage.

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self._rollouts.autoscaler)
        self._exit_stack.enter_context(self._buffer)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def remaining_steps(self) -> range:
        """Returns the numbers of the steps that are left, and starts the clock for the first. Steps count from 1."""
        self._report.start_step_clock()
        return range(self._run.state.step + 1, self._data.steps + 1)

    async def sample_episodes(self, step: int) -> list[Episode]:
        """Begins `step`, and returns its scored episodes. Their sampling may have begun up to `staleness` steps ago."""
        steps_left = self._data.steps - step + 1
        actor_count_metrics = self._rollouts.autoscaler.begin_step(steps_left=steps_left)
        self._step_metrics = dict(actor_count_metrics)
        self._is_update_done = False
        with self._report.timed_phase("wait"):
            return await self._buffer.sample_episodes()

    @asynccontextmanager
    async def recording(self, step: int, episodes: Sequence[Episode]) -> AsyncIterator[None]:
        """Encloses a step's update and weight sync, and then logs the step. No checkpoint or other sync runs meanwhile.

        Once the update has changed the weights, the step is logged as done even if the sync fails.
        """
        async with self._policies.holding_learners_for_update():
            try:
                yield
                busy_spans = await self._rollouts.take_busy_spans()  # When each actor was working.
                self._step_metrics |= self._report.idle_metrics(busy_spans)
            finally:
                if self._is_update_done:
                    self._record(step, episodes)

    async def update_policies(self, step: int, episodes: Sequence[Episode]) -> None:
        """Computes the advantages of `episodes`, and trains each policy on its replies. An outage trains nothing."""
        if self._buffer.judge_outage_cause:
            self._report.log_outage(step, episodes, self._buffer.judge_outage_cause)
        else:
            with self._report.timed_phase("learn"):
                batches = await batches_with_advantages(episodes, self._policies, step, self._data.steps)
                self._step_metrics |= await self._policies.train(batches, version=step)
        self._is_update_done = True

    async def sync_weights_if_due(self, step: int) -> None:
        """Sends the learners' weights to the engines every `sync.every` steps, and for a checkpoint or evaluation."""
        if self._run.is_sync_due(step) or self._data.is_eval_due(step):
            with self._report.timed_phase("sync"):
                self._step_metrics |= await self._policies.sync_weights(version=step)

    def check_guards(self, episodes: Sequence[Episode]) -> None:
        """Raises if the run has long been going nowhere, as with a judge that stays down or rewards that stay flat."""
        self._buffer.raise_if_stalled(episodes)
        self._guards.warn_or_stop()

    async def evaluate_if_due(self, step: int) -> None:
        """Evaluates on the held-out rows if `step` is due, and takes a checkpoint if the result is the best so far."""
        state = self._run.state
        was_evaluated_before_resume = state.step == step and state.is_evaluated
        if not self._data.is_eval_due(step) or was_evaluated_before_resume:
            return
        metrics, episodes = await evaluate(self._run.job, self._rollouts, self._data.eval, self._report.progress)
        self._report.log_eval(step, metrics, episodes)
        ranking_value = checkpoint_ranking_value(self._run.settings, metrics, episodes)
        await self._policies.checkpointer.save_if_best(step, ranking_value)

    def finish(self) -> None:
        """Marks the run as complete, by advancing its state to the last step.

        This matters if the last steps fell in an outage that was too short to stop the run. The last step is marked as
        evaluated, so that a resume does not evaluate it again.
        """
        if self._run.state.step < self._data.steps:
            self._run.advance_state(step=self._data.steps, is_evaluated=True, **self._buffer.resume_state)

    def _record(self, step: int, episodes: Sequence[Episode]) -> None:
        """Logs the step, and advances the state from which the run would resume."""
        logged_metrics = self._report.log_step(step, self._step_metrics, episodes)
        self._guards.record_step(logged_metrics, episodes)
        if not self._buffer.judge_outage_cause:
            self._run.advance_state(
                step=step, kl_coefs=self._policies.kl_coefs, **self._buffer.resume_state, **self._guards.state_to_save
            )
