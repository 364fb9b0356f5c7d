"""All trained models of a run. They load, step, sync and are saved together, so they never drift apart."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from raylrl.cluster.resources import run_resources
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.data.items import Item
from raylrl.filesystem import join_path, retry_until_stored
from raylrl.learner.group import LearnerGroup
from raylrl.models.digests import START_DIGESTS
from raylrl.records import Batch
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.dataset import Dataset
from raylrl.store.checkpointer import Checkpointer
from raylrl.store.checkpoints import RL
from raylrl.store.inputs import check_model_is_unchanged, parts_of
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.training.policy import Policy

ROWS_SAMPLED = 200


class Policies:
    """An async context manager, which stops every learner on the way out. Iterating gives each `Policy`."""

    def __init__(self, run: Run, rollouts: Rollouts, report: Report) -> None:
        self._run, self._rollouts, self._report = run, rollouts, report
        self._by_name = {name: Policy(name, rollouts) for name in run.job.task.policies}
        self._exits = AsyncExitStack()
        self.reward_learners: dict[str, LearnerGroup] = {}
        """The reward model's learner, while that stage lasts. It is saved with the policies."""
        self.checkpointer = Checkpointer(run, self.learners)
        self.is_started = self.is_finishing = False

    async def __aenter__(self) -> Self:
        for policy in self:
            await self._exits.enter_async_context(policy)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exits.aclose()

    def __iter__(self) -> Iterator[Policy]:
        return iter(self._by_name.values())

    @property
    def kl_coefs(self) -> dict[str, float]:
        return {policy.name: policy.kl_coef for policy in self}

    def learners(self) -> dict[str, LearnerGroup]:
        return {policy.name: policy.learner for policy in self} | self.reward_learners

    async def start(self, data: Dataset) -> None:
        """Places the roles, restores the last checkpoint, and deletes what was logged after it."""
        run, rollouts, resources = self._run, self._rollouts, run_resources(self._run.job)
        await asyncio.to_thread(self._check_models_are_unchanged)
        for policy in self:
            if policy.name in run.state.staged:
                await policy.start_rl_from(run.folder.warmed_up)
            if run.settings.kl.target:
                policy.kl_coef = run.state.kl_coefs.get(policy.name) or policy.kl_coef
        if run.is_past("reward_model") and (reward_model := run.job.untrained_reward_model()):
            await self.serve_reward_model(reward_model)
            resources = [it.alternative or it for it in resources]
        await rollouts.place(resources, {policy.name: policy.learner.place for policy in self})
        await run.output.check_seen_by_all_nodes()  # Placing the roles may have brought new nodes.
        self._report.progress.phase("Loading models")
        async with self.checkpointer.lock:
            await gather_or_cancel([rollouts.start_all(), *map(self._start_policy, self)])
            await retry_until_stored(lambda: asyncio.to_thread(run.roll_back), run.settings.timeouts.storage_s)
            self.checkpointer.matches_state, self.is_started = run.last_checkpoint is not None, True
        shared = _system_prompts(run.job, data.train)
        run.state = run.state.replace(layout=data.split_digest, split=data.split, system_prompts=shared)
        self._report.begin(data.steps, data.counts())
        rollouts.steps = data.steps

    async def _start_policy(self, policy: Policy) -> None:
        await policy.start()
        await self.checkpointer.restore(policy.name)
        if (state := self._run.state).stage != "warmup":
            await policy.sync_weights(state.step if state.stage == RL else 0)

    async def reset_optimizer_and_reference(self) -> None:
        """Makes the present weights the KL reference and version 0 on the engines, and resets the optimisers."""
        await gather_or_cancel(policy.reset_optimizer_and_reference() for policy in self)

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Around one RL step's work on the learners. No checkpoint and no other sync comes in between."""
        async with self.checkpointer.holding_saves():
            with self._rollouts.scaling.learning(), self._rollouts.pools.cards.turns.reserved():
                yield

    async def train(self, batches: Mapping[str, Batch], version: int | None = None) -> dict[str, float]:
        """One step of each learner that has a batch. In RL, `version` becomes every policy's weight version."""
        for policy in self if version is not None else ():
            policy.version = version
        return _merged(await gather_or_cancel(self._by_name[name].train(it) for name, it in batches.items()))

    async def sync_weights(self, version: int) -> dict[str, float]:
        return _merged(await gather_or_cancel(policy.sync_weights(version) for policy in self))

    async def new_reward_learner(self, name: str) -> LearnerGroup:
        """It is not started, and stops with the policies' learners at the latest."""
        learner = LearnerGroup(name, self._run.settings, stop_ids=None, cards=self._rollouts.pools.cards)
        return await self._exits.enter_async_context(learner)

    async def serve_reward_model(self, name: str) -> None:
        """Its scorer then starts from the weights that this run has trained."""
        job = self._run.job.with_model(name, path=join_path(self._run.folder.stages, name))
        await self._rollouts.set_model(name, job.settings.models[name])

    async def export(self) -> None:
        state, final = self._run.state, self._run.folder.final
        self._report.say_totals()
        self._report.progress.phase("Saving")
        if self._run.settings.checkpoint.every:  # With no checkpoint, a refusal would lose the weights.
            await asyncio.to_thread(self._check_models_are_unchanged)
        inputs, exports = self._run.new_checkpoint().inputs, []
        for policy in self:
            metadata: dict[str, object] = {"step": state.step, "split": state.split}
            metadata["system_prompt"] = state.system_prompts.get(policy.name)
            if policy.name not in state.staged:
                metadata[START_DIGESTS] = parts_of(f"models.{policy.name}", inputs)
            exports.append(policy.export(final, **metadata))
        await gather_or_cancel(exports)
        say(f"The weights after step {state.step} are in {final}")

    def _check_models_are_unchanged(self) -> None:
        """A restart and an export read the policies' files again, perhaps days after the run began."""
        inputs = self._run.new_checkpoint().inputs
        for policy in self:
            check_model_is_unchanged(policy.name, self._run.settings.models[policy.name], inputs)

    async def finish(self) -> None:
        """Writes the last checkpoint, and the final models if RL has begun."""
        checkpointer, self.is_finishing = self.checkpointer, True
        await checkpointer.write_logs()
        async with checkpointer.lock:
            await checkpointer.begin_save()
            if checkpointer.matches_state and self._run.state.stage == RL:
                await self.export()
            await retry_until_stored(checkpointer.save, self._run.settings.timeouts.storage_s)


def _system_prompts(job: Job, items: Sequence[Item]) -> dict[str, str]:
    """By policy, the system message that all of a sample of the rows' prompts have, if there is such a one."""
    found: dict[str, set[str | None]] = defaultdict(set)
    for item in items[:: max(len(items) // ROWS_SAMPLED, 1)]:
        for name, prompt in job.of(item.source).first_prompts(item.row).items():
            found[name].add(next((it["content"] for it in prompt if it["role"] == "system"), None))
    found = found or {name: {job.settings.system_prompt} for name in job.task.policies}
    return {name: text for name, texts in found.items() if len(texts) == 1 and (text := texts.pop())}


def _merged(each: Iterable[Mapping[str, float]]) -> dict[str, float]:
    return {name: value for metrics in each for name, value in metrics.items()}
