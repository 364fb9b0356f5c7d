"""All trained models of a run. They load, step, sync and are saved together, so they never drift apart.

A *role* is a group of actors with one purpose, such as a model's learner or engines. A run has *stages*: perhaps a
*warm-up* (SFT on demonstrations), perhaps the training of a reward model, and then its *main stage*, which is RL, SFT
or DPO. A *scorer* is the actor that serves a reward model. The weights' *version* is how many RL steps they have had.

A *job* is a task with its settings. Whoever sends commands to the learners holds the checkpointer's lock.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from raylrl.cluster.resources import training_run_resources
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.conversation.types import Message
from raylrl.data.items import Item
from raylrl.filesystem import join_path, retry_until_stored
from raylrl.learner.group import LearnerGroup
from raylrl.models.digests import START_DIGESTS_KEY
from raylrl.records import Batch
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.dataset import Dataset
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.inputs import check_model_is_unchanged, digests_by_part_of
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.tasks.stages import Stage
from raylrl.training.policy import Policy

ROWS_READ_FOR_SYSTEM_PROMPT = 200


class Policies:
    """The run's policies. Iterating gives each `Policy`. As an async context manager, it stops the learners on exit."""

    def __init__(self, run: Run, rollouts: Rollouts, report: Report) -> None:
        self._run = run
        self._rollouts = rollouts
        self._report = report
        self._by_name = {name: Policy(name, rollouts) for name in run.job.roles.trained_models}
        self._exit_stack = AsyncExitStack()
        self.reward_learners: dict[str, LearnerGroup] = {}
        """The reward model's learner, by its name, while that stage lasts. It is saved with the policies."""
        self.checkpointer = Checkpointer(run, self.learners)
        self.is_started = False
        """Whether every role has loaded, and the learners hold the weights of the last checkpoint."""
        self.is_finishing = False
        """Whether the last checkpoint and the export have begun. Reaching a `budget.*` limit does not stop those."""

    async def __aenter__(self) -> Self:
        for policy in self:
            await self._exit_stack.enter_async_context(policy)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exit_stack.aclose()

    def __iter__(self) -> Iterator[Policy]:
        return iter(self._by_name.values())

    @property
    def kl_coefs(self) -> dict[str, float]:
        """Each policy's present KL coefficient, which a checkpoint keeps."""
        return {policy.name: policy.kl_coef for policy in self}

    def learners(self) -> dict[str, LearnerGroup]:
        """Returns every learner of the present stage, by its model's name."""
        policy_learners = {policy.name: policy.learner for policy in self}
        return policy_learners | self.reward_learners

    async def start(self, data: Dataset) -> None:
        """Places and loads every role, restores the last checkpoint, and deletes what was logged after it."""
        run = self._run
        await asyncio.to_thread(self._check_models_are_unchanged)
        await self._adopt_results_of_earlier_stages()
        await self._place_roles()
        await run.output.check_seen_by_all_nodes()  # Placing the roles may have brought new nodes.

        self._report.progress.show_phase("Loading models")
        async with self.checkpointer.lock:
            policy_starts = [self._start_policy(policy) for policy in self]
            await gather_or_cancel([self._rollouts.start_all_pools(), *policy_starts])
            await retry_until_stored(lambda: asyncio.to_thread(run.roll_back), run.settings.timeouts.storage_s)
            # The learners' weights are now those that `run.state` describes, if they came from a checkpoint.
            self.checkpointer.weights_match_state = run.last_checkpoint is not None
            self.is_started = True

        system_prompts = _shared_system_prompts(run.job, data.train)
        # `layout` and `split` record which rows are trained on and which are held out.
        run.state = run.state.replace(layout=data.layout_digest, split=data.split, system_prompts=system_prompts)
        self._report.record_run_start(data.steps, data.row_counts())
        self._rollouts.total_steps = data.steps  # A task reads this total as `ctx.steps`.

    async def _adopt_results_of_earlier_stages(self) -> None:
        """On a resume, points the roles at what the warm-up and the reward model's stage have exported."""
        run = self._run
        for policy in self:
            if policy.name in run.state.staged:  # These are the policies that the warm-up exported.
                await policy.adopt_warmup_export(run.folder.warmup_export_folder)
            if run.settings.kl.target:  # The coefficient adapts, so it goes on from the checkpoint's value.
                policy.kl_coef = run.state.kl_coefs.get(policy.name) or policy.kl_coef
        # The name of the reward model that this run trains, if any.
        reward_model = run.job.roles.reward_model_to_train
        if reward_model and self._is_in_main_stage():
            await self.point_scorer_at_trained_weights(reward_model)

    async def _place_roles(self) -> None:
        """Gets each role its nodes. The learners begin to load as soon as they have theirs."""
        all_resources = training_run_resources(self._run.job)
        if self._is_in_main_stage():
            # Any reward model is trained by now. So it needs room for its scorer, and not for its learner.
            all_resources = [resources.later_replacement or resources for resources in all_resources]
        place_learner = {policy.name: policy.learner.place for policy in self}
        await self._rollouts.place_roles(all_resources, place_learner)

    async def _start_policy(self, policy: Policy) -> None:
        """Loads a policy and restores its weights. The engines get them too, unless the warm-up will change them."""
        await policy.start()
        await self.checkpointer.restore(policy.name)
        if self._is_in_main_stage():
            await policy.sync_weights(version=self._run.state.step)
        elif self._run.stage is not Stage.WARMUP:  # The run is training its reward model, before any RL step.
            await policy.sync_weights(version=0)

    def _is_in_main_stage(self) -> bool:
        """Returns whether the run has reached RL, or SFT or DPO if it ends with one of those."""
        return self._run.stage is self._run.job.roles.main_stage

    async def reset_optimizer_and_reference(self) -> None:
        """Makes the present weights the KL reference and version 0 on the engines, and resets the optimisers."""
        await gather_or_cancel(policy.reset_optimizer_and_reference() for policy in self)

    @asynccontextmanager
    async def holding_learners_for_update(self) -> AsyncIterator[None]:
        """Encloses one RL step's work on the learners, so that no checkpoint and no other sync comes in between.

        The autoscaler counts this time as learning. Under colocation, the GPUs go to no other role until it ends.
        """
        async with self.checkpointer.blocking_checkpoints():
            with (
                self._rollouts.autoscaler.counting_as_learning(),
                self._rollouts.pools.colocated_gpus.turns.suspending_pool_wakeups(),  # This keeps the colocated GPUs.
            ):
                yield

    async def train(self, batches: Mapping[str, Batch], version: int | None = None) -> dict[str, float]:
        """Makes one step of each learner that has a batch, all at the same time. Returns their metrics.

        `batches` are by the policy's name. In RL, `version` becomes every policy's weight version.
        """
        if version is not None:
            for policy in self:
                policy.weights_version = version
        learner_steps = [self._by_name[name].train(batch) for name, batch in batches.items()]
        return _merge_metrics(await gather_or_cancel(learner_steps))

    async def sync_weights(self, version: int) -> dict[str, float]:
        """Sends each policy's weights to its engines, as `version`. Returns the syncs' metrics."""
        syncs = [policy.sync_weights(version) for policy in self]
        return _merge_metrics(await gather_or_cancel(syncs))

    async def new_reward_learner(self, name: str) -> LearnerGroup:
        """Returns a learner for the reward model `name`, not yet started. It stops with the policies at the latest."""
        learner = LearnerGroup(name, self._run.settings, stop_ids=None, turn_gpus=self._rollouts.pools.colocated_gpus)
        return await self._exit_stack.enter_async_context(learner)

    async def point_scorer_at_trained_weights(self, name: str) -> None:
        """Makes the scorer of the reward model `name` load the weights that this run has trained."""
        trained_path = join_path(self._run.folder.stages_folder, name)
        job = self._run.job.with_model_settings(name, path=trained_path)
        await self._rollouts.set_model(name, job.settings.models[name])

    async def export(self) -> None:
        """Writes each policy to the run's final/ folder, as a standard Hugging Face model."""
        state = self._run.state
        final_folder = self._run.folder.final_export_folder
        self._report.say_totals()
        self._report.progress.show_phase("Saving")
        # The check may raise. It is skipped in a run without checkpoints, where that would lose the trained weights.
        if self._run.settings.checkpoint.every:
            await asyncio.to_thread(self._check_models_are_unchanged)
        # These are digests of the files that the run began with. `new_checkpoint` only builds a record, in memory.
        input_digests = self._run.new_checkpoint().inputs
        exports = []
        for policy in self:
            metadata: dict[str, object] = {
                "step": state.step,
                # The split records which rows were trained on and which were held out.
                "split": state.split,
                "system_prompt": state.system_prompts.get(policy.name),
            }
            if policy.name not in state.staged:  # RL began from the user's model, and not from the warm-up's export.
                # The export records the digests of that model's files, so that an adapter's base can be verified.
                metadata[START_DIGESTS_KEY] = digests_by_part_of(f"models.{policy.name}", input_digests)
            exports.append(policy.export(final_folder, **metadata))
        await gather_or_cancel(exports)
        say(f"The weights after step {state.step} are in {final_folder}")

    def _check_models_are_unchanged(self) -> None:
        """Raises if a policy's files are not those that the run began with.

        A restart and an export read those files again, perhaps days after the run began.
        """
        input_digests = self._run.new_checkpoint().inputs
        for policy in self:
            check_model_is_unchanged(policy.name, self._run.settings.models[policy.name], input_digests)

    async def finish(self) -> None:
        """Writes the last checkpoint and, if the run has reached its main stage, the final models."""
        self.is_finishing = True
        checkpointer = self.checkpointer
        await checkpointer.write_logs()
        async with checkpointer.lock:
            await checkpointer.begin_save()  # The checkpoint is written in the background, beside the export.
            # Weights of a half-done step are not exported.
            if checkpointer.weights_match_state and self._is_in_main_stage():
                await self.export()
            await retry_until_stored(checkpointer.save, self._run.settings.timeouts.storage_s)


def _shared_system_prompts(job: Job, items: Sequence[Item]) -> dict[str, str]:
    """Returns each policy's system prompt, if it is the same in all of that policy's prompts. An export records it.

    Only an evenly spaced sample of the rows is read.
    """
    texts_by_policy: dict[str, set[str | None]] = defaultdict(set)
    stride = max(len(items) // ROWS_READ_FOR_SYSTEM_PROMPT, 1)
    for item in items[::stride]:
        for name, prompt in job.for_source(item.source).first_prompts(item.row).items():
            texts_by_policy[name].add(_system_text_of(prompt))
    if not texts_by_policy:  # The task does not say what its prompts are, so only the setting is known.
        for name in job.task.policies:
            texts_by_policy[name].add(job.settings.system_prompt)

    system_prompts = {}
    for name, texts in texts_by_policy.items():
        if len(texts) == 1:
            only_text = texts.pop()
            if only_text:
                system_prompts[name] = only_text
    return system_prompts


def _system_text_of(prompt: Sequence[Message]) -> str | None:
    """Returns the content of the prompt's first system message, or None if it has no such message."""
    for message in prompt:
        if message["role"] == "system":
            return message["content"]
    return None


def _merge_metrics(metrics_of_policies: Iterable[Mapping[str, float]]) -> dict[str, float]:
    all_metrics: dict[str, float] = {}
    for metrics in metrics_of_policies:
        all_metrics.update(metrics)
    return all_metrics
