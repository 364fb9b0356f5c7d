"""A trained model as the driver sees it: a learner group, and the engines that sample from its weights."""

import math
import shutil
from contextlib import suppress
from functools import partial
from typing import Any, Self

from raylrl.algos.schedules import adapted_kl_coef
from raylrl.cluster.pool import Pool
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.models import START
from raylrl.console import say
from raylrl.errors import EngineFailure
from raylrl.filesystem import is_url, join_path, retry_until_stored
from raylrl.learner.group import LearnerGroup
from raylrl.records import Batch
from raylrl.rollout.rollouts import Rollouts
from raylrl.store.run import Run
from raylrl.sync.weight_sync import PROBE_TEXT, WeightSync


class Policy:
    """An async context manager, which stops the learner on the way out."""

    def __init__(self, name: str, rollouts: Rollouts) -> None:
        self.name, self.job, self._rollouts = name, rollouts.job, rollouts
        self._cards = rollouts.pools.cards
        self.kl_coef = self.job.settings.kl.coef
        self.version: int | None = None
        """How many RL steps the learner's weights have had. None before the engines first need them."""
        self.learner = self._new_learner()
        self._has_described_sync = False
        self._start = self.job.settings.models[name].model_dump(include={"path", "adapter"})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.learner.stop()
        if hasattr(self, "sync") and self.sync.is_transferring:  # Such engines could serve no other learner.
            self._rollouts.pools.stop(self.name)

    @property
    def engines(self) -> Pool:
        return self._rollouts.pools.running[self.name]

    @property
    def wants_sync(self) -> bool:
        """Whether an engine waits to join or to leave, which it does only at a sync."""
        pool = self._rollouts.pools.running.get(self.name)
        return self.version is not None and bool(pool and pool.wants_sync)

    async def start(self) -> None:
        """Loads the learner and the engines side by side, and connects them."""
        if self.job.settings.is_offline:
            notes = await self.learner.start()
        else:
            notes = await self._start_with_engines()
        for note in notes:
            say(f"{self.name}: {note}")

    async def _start_with_engines(self) -> list[str]:
        notes: Any = (await gather_or_cancel([self.learner.start(), self._rollouts.start(self.name)]))[0]
        chat = self.job.chat(self.name)
        probe = chat.encode_reply(PROBE_TEXT, finished=False)[: chat.max_length - 1]
        self.sync = WeightSync(
            self.name, self.job.settings, self.learner, probe, lambda: self.engines, self._cards.turns
        )
        await self.sync.connect(await self.engines.begin_sync())
        return list(notes)

    async def reset_optimizer_and_reference(self) -> None:
        await self.learner.call("reset_optimizer_and_reference")
        await self.sync_weights(version=0)

    async def train(self, batch: Batch) -> dict[str, float]:
        """One step of the learner. Returns its metrics, each under the model's name."""
        metrics, kl = await self.learner.step(batch) | batch.metrics, self.job.settings.kl
        if batch.kind == "rl" and kl.target and math.isfinite(metrics.get("kl_per_reply", math.nan)):
            self.kl_coef = adapted_kl_coef(
                self.kl_coef, metrics["kl_per_reply"], target=kl.target, replies=len(batch.examples), horizon=kl.horizon
            )
        return {f"{self.name}/{name}": value for name, value in metrics.items()}

    async def sync_weights(self, version: int) -> dict[str, float]:
        """Sends the weights to the engines that are up. One that is being replaced gets them once it has loaded."""
        self.version = version
        while engines := not self.job.settings.is_offline and await self.engines.begin_sync():
            with suppress(EngineFailure), self._cards.turns.reserved():
                await self.sync.connect(engines)
                gap = await self.sync.send(version)
                self.engines.end_sync()
                if not self._has_described_sync:
                    self._has_described_sync = True
                    say(f"{self.name}: {self.sync.describe()}.")
                return {f"{self.name}/sync_gap": gap}
        return {}

    async def export(self, folder: str, **metadata: object) -> None:
        """Writes a standard model to `folder`/NAME. `metadata` go into its raylrl.json."""
        export = partial(self.learner.call, "export", join_path(folder, self.name), metadata | {"start": self._start})
        await retry_until_stored(export, self.job.settings.timeouts.storage_s)

    async def start_rl_from(self, folder: str) -> bool:
        """Makes the warm-up's export in `folder` the model that RL begins with, and so also NAME@start.

        Returns whether it merged the warm-up's adapter. The learner and the engines are then new, and not started.
        """
        self._start = {"path": join_path(folder, self.name), "adapter": None}
        if self.job.settings.uses_start_model(self.name):
            start = self.name + START
            await self._rollouts.set_model(start, self.job.with_model(start, **self._start).settings.models[start])
        if not self.job.settings.merges_warmup(self.name):
            return False
        await self.learner.stop()
        self.job = self.job.with_model(self.name, **self._start, merge_folder=_merge_folder(folder, self.name))
        self.learner = self._new_learner()
        await self._rollouts.set_model(self.name, self.job.settings.models[self.name])
        return True

    def _new_learner(self) -> LearnerGroup:
        job = self.job
        return LearnerGroup(
            self.name, job.settings, job.chat(self.name).stop_ids, job.function(job.settings.loss.custom), self._cards
        )


def remove_merged_models(run: Run) -> None:
    for folder in filter(None, (_merge_folder(run.folder.warmed_up, it) for it in run.job.task.policies)):
        shutil.rmtree(folder, ignore_errors=True)


def _merge_folder(warmed_up: str, name: str) -> str | None:
    """The warm-up's merged adapter lies in the run's folder and not in the cache, as no later run could reuse it."""
    return None if is_url(warmed_up) else join_path(warmed_up, f".{name}.merged")
