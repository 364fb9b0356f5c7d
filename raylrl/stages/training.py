"""A run's roles, from their start to their end or their loss."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from raylrl.cluster.claims import Claim
from raylrl.console import say
from raylrl.job import Job
from raylrl.recovery.guards import Guards
from raylrl.recovery.retries import until_stored
from raylrl.report.folder import RunFolder
from raylrl.report.progress import Progress
from raylrl.report.run_report import RunReport
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.checkpointer import Checkpointer
from raylrl.stages.dataset import Dataset
from raylrl.stages.history import History
from raylrl.stages.placement import place
from raylrl.stages.policy import Policy
from raylrl.storage import within
from raylrl.waiting import all_of


@dataclass
class Training:
    job: Job
    history: History
    rollouts: Rollouts
    policies: list[Policy]
    report: RunReport
    checkpoints: Checkpointer
    guards: Guards
    roles: AsyncExitStack
    """Ends those that a stage adds, once their work is saved."""
    judges_are_up: asyncio.Event = field(default_factory=asyncio.Event)
    is_loaded: bool = False
    is_finishing: bool = False

    async def load(self, claims: Sequence[Claim]) -> None:
        """Places every role and loads its model, as the last checkpoint left them."""
        state, output = self.checkpoints.state, self.history.output
        for policy in self.policies:
            if policy.name in state.staged:
                await policy.build_on(self.report.folder.warmed_up, self.rollouts)
            if self.job.settings.kl.target:
                policy.kl_coef = state.kl_coefs.get(policy.name) or policy.kl_coef
        if state.stage == "step":
            for name in (it.learner for it in claims if it.learner and it.alternative):  # The reward model is trained.
                await self.serve_trained(name)
            claims = [it.alternative or it for it in claims]
        await place(self.job, claims, self.rollouts, self.policies)
        await output.check_seen_by_all_nodes()  # Those that have come since.
        self.report.progress.phase("Loading models")
        async with self.checkpoints.turn:
            await all_of([self.rollouts.open_all(), *map(self._load_policy, self.policies)])
            await until_stored(lambda: asyncio.to_thread(self.history.roll_back), self.job.settings.timeouts.storage_s)
            self.checkpoints.has_work, self.is_loaded = self.history.last is not None, True

    def begin(self, data: Dataset) -> None:
        say(f"Writing to {self.history.output.place}")
        if self.job.settings.checkpoint.every:
            self.history.say_how_to_resume()
        self.report.folder.describe(self.job.settings, data.counts())
        self.report.steps = self.rollouts.steps = data.steps
        self.checkpoints.state = self.checkpoints.state.but(layout=data.layout, split=data.split)
        for policy in self.policies:
            policy.split = data.split

    async def _load_policy(self, policy: Policy) -> None:
        await policy.start(self.rollouts)
        await self.checkpoints.restore(policy.name)
        if (state := self.checkpoints.state).stage != "warmup":
            await policy.publish(state.step if state.stage == "step" else 0)

    async def serve_trained(self, reward_model: str) -> None:
        job = self.job.with_model(reward_model, path=within(self.report.folder.stages, reward_model))
        await self.rollouts.replace(reward_model, job.settings.models[reward_model])

    async def export(self) -> None:
        step, final = self.checkpoints.state.step, self.report.folder.final
        self.report.say_usage()
        self.report.progress.phase("Saving")
        await all_of(policy.export(final, step=step) for policy in self.policies)
        say(f"The weights after step {step} are in {final}")

    async def finish(self) -> None:
        self.is_finishing = True
        await self.checkpoints.write_logs()
        async with self.checkpoints.turn:
            await self.checkpoints.commit()
            if self.checkpoints.has_work and self.checkpoints.state.stage == "step":
                await self.export()
            await until_stored(self.checkpoints.save, self.job.settings.timeouts.storage_s)


@asynccontextmanager
async def training(job: Job, history: History, progress: Progress) -> AsyncIterator[Training]:
    """No role has a model yet. All of them end with this context."""
    output = history.output
    async with AsyncExitStack() as stack:
        await output.check_seen_by_all_nodes()
        rollouts = await stack.enter_async_context(Rollouts(job, trained=job.task.policies, is_training=True))
        policies = [await stack.enter_async_context(Policy(name, job)) for name in job.task.policies]
        folder = RunFolder(output.local, output.place)
        checkpoints = Checkpointer(history, folder, policies)
        report = RunReport(folder, progress, job.task.policies, job.settings.timeline)
        guards = Guards(job.settings, history.state.first_entropies, history.state.streaks)
        run = Training(job, history, rollouts, policies, report, checkpoints, guards, stack)
        run.judges_are_up.set()
        yield run
