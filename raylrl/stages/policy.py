"""A trained model as the driver sees it: a learner group, and the engines that sample from its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from raylrl.algos.schedules import learning_rate
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.learner.batching import examples_of
from raylrl.learner.group import LearnerGroup
from raylrl.records import Batch, Episode
from raylrl.report.folder import RunFolder
from raylrl.report.progress import say
from raylrl.rollout.rollouts import Rollouts
from raylrl.sync.publisher import PROBE_TEXT, Publisher
from raylrl.waiting import all_of


class Policy:
    """An async context manager, which stops the learner on the way out."""

    def __init__(self, name: str, job: Job) -> None:
        self.name = name
        self._job, self._model = job, job.settings.models[name]
        self.learner = LearnerGroup(name, job.settings, job.chat(name).stop_ids)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.learner.stop()

    async def start(self, rollouts: Rollouts) -> None:
        """Loads the learner and the engines side by side, and connects them."""
        notes, engines = await all_of([self.learner.start(), rollouts.replicas(self.name)])
        chat = self._job.chat(self.name)
        probe = chat.encode_reply(PROBE_TEXT, finished=False)[: chat.max_length - 1]
        self.publisher = Publisher(self.name, self._job.settings, self.learner, engines, probe)
        await self.publisher.connect()
        if not self._model.sampling.matches_learner:
            notes.append(
                "With top_p, top_k, a penalty or temperature 0, the sampler and the learner differ by design, "
                "so importance correction and logprob_gap are off."
            )
        for note in notes:
            say(f"{self.name}: {note}")

    async def begin_rl(self) -> None:
        await self.learner.call("begin_rl")
        await self.publisher.publish(version=0)

    async def learn(self, episodes: Sequence[Episode], step: int, steps: int) -> dict[str, float]:
        """One RL step. With no reply to train on, the weights stay as they are."""
        model = self._model
        examples = examples_of(self.name, episodes, self._job.settings)
        if not examples:
            return {}
        lr = learning_rate(model.lr, step, steps, schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
        figures = await self.learner.step(Batch("policy", examples, lr)) | {"lr": lr}
        return {f"{self.name}/{name}": value for name, value in figures.items()}

    async def publish(self, version: int) -> dict[str, float]:
        return {f"{self.name}/sync_gap": await self.publisher.publish(version)}

    async def check_can_export(self, folder: RunFolder) -> None:
        """Otherwise the trained model would be written to a disk that goes away with the learner's node."""
        if not await self.learner.call("can_see", str(folder.marker)):
            raise UsageError(
                f"The learner of {self.name} runs on a node that cannot see {folder.path}. "
                "Set output, or RAYLRL_STORAGE, to a folder that all nodes share."
            )

    async def export(self, folder: Path) -> None:
        await self.learner.call("export", str(folder / self.name))
