"""A trained model as the driver sees it: a learner group, and the engines that sample from its weights."""

import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Self

from raylrl.algos.schedules import adapted_kl_coef, learning_rate
from raylrl.config.models import START
from raylrl.console import say
from raylrl.data.order import Split
from raylrl.errors import EnginesLost
from raylrl.job import Job
from raylrl.learner.batching import chains_of, example_of, examples_of, penalize_overlong, scored_groups
from raylrl.learner.custom import CustomAdvantage
from raylrl.learner.group import LearnerGroup
from raylrl.records import Batch, Episode, Reply
from raylrl.recovery.retries import until_stored
from raylrl.rollout.rollouts import Rollouts
from raylrl.storage import is_url, within
from raylrl.sync.publisher import PROBE_TEXT, Publisher
from raylrl.waiting import all_of


class Policy:
    """An async context manager, which stops the learner on the way out."""

    def __init__(self, name: str, job: Job) -> None:
        self.name = name
        self.kl_coef = job.settings.kl.coef
        self.version: int | None = None
        """The RL steps that the learner's weights have had. None until the engines are first to get them."""
        self.split: Split | None = None
        self._scratch: str | None = None
        self._has_told_of_sync = False
        self._start = job.settings.models[name].model_dump(include={"path", "adapter"})
        self._adopt(job)

    def _adopt(self, job: Job) -> None:
        self._job, self._model = job, job.settings.models[self.name]
        loss, advantage = job.function(job.settings.loss.custom), job.function(job.settings.advantage.custom)
        self._advantage = CustomAdvantage(advantage, job.settings) if advantage else None
        self.learner = LearnerGroup(self.name, job.settings, job.chat(self.name).stop_ids, loss)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.learner.stop()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    async def start(self, rollouts: Rollouts) -> None:
        """Loads the learner and the engines side by side, and connects them."""
        notes, _ = await all_of([self.learner.start(), rollouts.replicas(self.name)])
        chat = self._job.chat(self.name)
        probe = chat.encode_reply(PROBE_TEXT, finished=False)[: chat.max_length - 1]
        self.publisher = Publisher(
            self.name, self._job.settings, self.learner, probe, partial(rollouts.evict, self.name)
        )
        self._rollouts = rollouts
        await self.publisher.connect(await rollouts.begin_sync(self.name))
        if not self._model.sampling.matches_learner:
            notes.append(
                "With top_p, top_k, a penalty or temperature 0, the sampler and the learner differ by design, "
                "so importance correction and logprob_gap are off."
            )
        for note in notes:
            say(f"{self.name}: {note}")

    async def close_stage(self, folder: str) -> None:
        """Exports what is trained so far. To merge an adapter then takes a new learner and new engines."""
        await self.export(folder)
        if await self.build_on(folder, self._rollouts):
            await self.start(self._rollouts)

    async def build_on(self, folder: str, rollouts: Rollouts) -> bool:
        """Makes the export in `folder` the start of RL. Returns whether the learner and the engines are new."""
        self._start = {"path": within(folder, self.name), "adapter": None}
        if self._job.settings.starts_as(self.name):
            start = self.name + START
            await rollouts.replace(start, self._job.with_model(start, **self._start).settings.models[start])
        if not self._job.settings.merges_warmup(self.name):
            return False
        await self.learner.stop()
        # No later run could reuse it from the cache.
        self._scratch = None if is_url(folder) else within(folder, f".{self.name}.merged")
        self._adopt(self._job.with_model(self.name, **self._start, merge_folder=self._scratch))
        await rollouts.replace(self.name, self._model)
        return True

    async def begin_rl(self) -> None:
        await self.learner.call("begin_rl")
        await self.publish(version=0)

    async def learn(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, float]:
        """One RL step. With no reply to train on, the weights stay as they are."""
        settings, model, self.version = self._job.settings, self._model, step
        groups = scored_groups(self.name, episodes)
        replies = [reply for group in groups for reply in group]
        penalize_overlong(replies, settings.overlong)
        kl = await self._kl_for_returns([it for group in groups if not all(it.dropped for it in group) for it in group])
        penalties = {reply: self.kl_coef * it for reply, it in kl.items()}
        examples = examples_of(groups, settings, penalties, self._advantage)
        if not examples:
            return {}
        lr = learning_rate(model.lr, step, steps, schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
        figures = await self.learner.step(Batch("policy", list(examples.values()), lr, self.kl_coef)) | {"lr": lr}
        if settings.has_token_advantages:
            for reply, advantage in zip(examples, await self.learner.call("advantages"), strict=True):
                reply.advantage = advantage
        if kl:
            figures["kl"] = sum(kl.values()) / sum(reply.sampled_tokens for reply in kl)
            figures["kl_per_reply"] = fmean(kl.values())
        if settings.kl.coef:
            figures["kl_coef"] = self.kl_coef
            self._adapt_kl(figures["kl_per_reply"], len(examples))
        return {f"{self.name}/{name}": value for name, value in figures.items()}

    async def _kl_for_returns(self, replies: list[Reply]) -> dict[Reply, float]:
        """Each reply's KL, where that is to be taken from its return before the group's baseline."""
        settings = self._job.settings
        if not (replies and settings.kl.coef and settings.kl.in_reward) or settings.has_token_advantages:
            return {}
        chains, sums = [(reply, it) for reply in replies for it in chains_of(reply)], dict.fromkeys(replies, 0.0)
        for (reply, _), kl in zip(chains, await self.learner.reply_kl([example_of(*it) for it in chains]), strict=True):
            sums[reply] += kl
        return sums

    def _adapt_kl(self, kl: float, replies: int) -> None:
        settings = self._job.settings.kl
        if settings.target and math.isfinite(kl):
            self.kl_coef = adapted_kl_coef(
                self.kl_coef, kl, target=settings.target, replies=replies, horizon=settings.horizon
            )

    async def publish(self, version: int) -> dict[str, float]:
        """To the engines that are up. One that is being replaced gets its weights when it has loaded."""
        self.version = version
        while engines := await self._rollouts.begin_sync(self.name):
            with suppress(EnginesLost):
                await self.publisher.connect(engines)
                gap = await self.publisher.publish(version)
                await self._rollouts.end_sync(self.name)
                if not self._has_told_of_sync:
                    self._has_told_of_sync = True
                    say(f"{self.name}: {self.publisher.describe()}.")
                return {f"{self.name}/sync_gap": gap}
        return {}

    async def export(self, folder: str, **facts: object) -> None:
        facts |= {"start": self._start, "split": self.split}
        export = partial(self.learner.call, "export", within(folder, self.name), facts)
        await until_stored(export, self._job.settings.timeouts.storage_s)
