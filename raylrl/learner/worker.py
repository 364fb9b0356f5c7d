"""What each Ray Train worker runs: load the model, then do what the mailbox says."""

import os
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from raylrl.actors.memory import release_freed_memory
from raylrl.actors.threads import thread_count
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.learner.export import export
from raylrl.learner.policy_model import PolicyModel
from raylrl.learner.ppo_trainer import PpoTrainer, ReturnTrainer
from raylrl.learner.reward_trainer import RewardTrainer
from raylrl.learner.trainer import Trainer
from raylrl.models.weights import model_folder
from raylrl.sync.buckets import flatten
from raylrl.sync.channel import Channel, Rendezvous
from raylrl.sync.manifest import Bucket, Manifest


class Commands:
    """Every rank gets each command, and the driver sees rank 0's answer."""

    def notes(self) -> list[str]:
        return []

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())


class Learner(Commands):
    """A policy's."""

    def __init__(self, name: str, settings: Settings, stop_ids: list[int], device: torch.device) -> None:
        self.name = name
        self.settings = settings.models[name]
        is_ppo = settings.algo == "ppo"
        value_lr_factor = settings.ppo.value_lr_factor if is_ppo else None
        self.model = PolicyModel(model_folder(self.settings), self.settings, stop_ids, device, value_lr_factor)
        kind = PpoTrainer if is_ppo else ReturnTrainer if settings.has_token_advantages else Trainer
        self.trainer = kind(self.model, settings, self.settings.learner.micro_batch_tokens)
        self._channel: Channel | None = None
        self._rendezvous: Rendezvous | None = None

    def notes(self) -> list[str]:
        return self.model.module.notes

    def step(self, batch: Any) -> dict[str, float]:
        figures = self.trainer.step(ray.get(batch))
        release_freed_memory()
        return figures

    def advantages(self) -> list[float]:
        assert isinstance(self.trainer, ReturnTrainer)
        return self.trainer.advantages

    def reply_kl(self, examples: Any) -> list[float]:
        return self.trainer.reply_kl(ray.get(examples))

    def begin_rl(self) -> None:
        self.trainer.begin_rl()

    def probe(self, ids: list[int]) -> list[float]:
        return self.trainer.probe(ids)

    def export(self, destination: str, start: dict[str, str | None]) -> None:
        export(self.model, self.name, self.settings, destination, start=start)

    def manifest(self, bucket_bytes: int) -> Manifest:
        return Manifest.of(self.model.shapes, self.model.dtype, bucket_bytes)

    def host_channel(self, timeout_s: float) -> tuple[str, int] | None:
        if dist.get_rank():
            return None
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address(), timeout_s)
        return self._rendezvous.address

    def join_channel(self, size: int, timeout_s: float) -> None:
        if self._channel:
            self._channel.close()
        if self._rendezvous:
            self._channel = Channel(self._rendezvous.address, 0, size, self.model.device, timeout_s)

    def broadcast(self, manifest: Manifest) -> None:
        for flat in self._buckets(manifest):
            assert self._channel is not None
            self._channel.broadcast(flat)

    def put(self, manifest: Manifest) -> list[Any]:
        """The buckets, in Ray's object store."""
        return [ray.put(flat.cpu().view(torch.uint8).numpy()) for flat in self._buckets(manifest)]

    def _buckets(self, manifest: Manifest) -> Iterator[torch.Tensor]:
        """Every rank takes part in gathering; only rank 0 gets the buckets."""
        for bucket in manifest.buckets:
            if (flat := self._gather(bucket, manifest.dtype)) is not None:
                yield flat

    def _gather(self, bucket: Bucket, dtype: str) -> torch.Tensor | None:
        with self.model.gathered([name for name, _ in bucket]) as tensors:
            return flatten(tensors, dtype) if dist.get_rank() == 0 else None


class RewardLearner(Commands):
    """A reward model's."""

    def __init__(self, name: str, settings: Settings, device: torch.device) -> None:
        self._trainer = RewardTrainer(settings.models[name], device)
        self.step = self._trainer.step

    def export(self, destination: str) -> None:
        self._trainer.export(destination)


def serve(mailbox: Any, name: str, settings: Settings, stop_ids: list[int] | None, keys: dict[str, str]) -> None:
    """Without `stop_ids`, the model is a reward model."""
    os.environ.update(keys)
    ray.get(mailbox.enrol.remote(ray.get_runtime_context().current_actor))
    torch.set_num_threads(thread_count(settings, name, settings.models[name].learner.workers))
    torch.manual_seed(settings.seed)  # New adapters and heads start alike on every rank.
    device = ray.train.torch.get_device()
    if stop_ids is None:
        learner = _attempt(partial(RewardLearner, name, settings, device))
    else:
        learner = _attempt(partial(Learner, name, settings, stop_ids, device))
    answer = learner if isinstance(learner, Exception) else learner.notes()
    while True:
        command, arguments = ray.get(mailbox.exchange.remote(dist.get_rank(), answer))
        if command == "stop":
            return
        answer = _attempt(partial(getattr(learner, command), *arguments))


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except RunError as error:
        return error
    except torch.OutOfMemoryError:
        advice = "Lower its learner.micro_batch_tokens, or use learner.gradient_checkpointing, zero=3 or LoRA."
        return RuntimeError(f"{traceback.format_exc()}{advice}")
    except Exception:
        return RuntimeError(traceback.format_exc())
