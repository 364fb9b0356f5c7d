"""What each Ray Train worker runs: load the model, then do what the mailbox says."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray._private.utils import estimate_available_memory

from raylrl.actors.cpu import release_freed_memory, thread_count
from raylrl.cluster.replica import SharedGpu, reserved_gpu
from raylrl.config.settings import Settings
from raylrl.errors import RunError, StorageError
from raylrl.learner.custom import CustomLoss
from raylrl.learner.policy_model import PolicyModel
from raylrl.learner.reward_trainer import RewardTrainer
from raylrl.learner.snapshot import export, restore, snapshot
from raylrl.learner.trainer import Trainer
from raylrl.learner.zero import ZeroModel
from raylrl.models.merge import model_folder
from raylrl.models.offload import Offload, tensors_of
from raylrl.records import ForwardOutput
from raylrl.store.checkpoints import SavedModel
from raylrl.sync.channel import keep_nccl_log
from raylrl.sync.layout import Checksums, WeightLayout, WeightProbe
from raylrl.sync.messages import TransportCall
from raylrl.sync.routes import LocalTransports
from raylrl.sync.tensors import checksum, flatten
from raylrl.sync.transport import LearnerProcess
from raylrl.tasks.user_code import UserFunction


class Commands:
    """Every rank gets each command, and the driver sees rank 0's answer."""

    model: ZeroModel
    shared_gpu: SharedGpu | None = None
    _offload: Offload | None = None
    _has_weights = True

    def perform(self, command: str, arguments: tuple[Any, ...]) -> Any:
        needs_only_weights = command == "run_transport"
        can_run_asleep = command in ("sleep", "wake") or (needs_only_weights and self._has_weights)
        if self._offload and not can_run_asleep:
            raise RunError(f"it is asleep, and was asked to {command}.")
        return getattr(self, command)(*arguments)

    def sleep(self, keeps_weights: bool) -> None:
        """Makes room for another role. With `keeps_weights`, it can still hand those over to its engines."""
        self._offload, self._has_weights = self._offload or Offload(self.model.device), keeps_weights
        self._offload.move_out(tensors_of(self.model), keep=self.model.weight_tensors() if keeps_weights else ())
        release_freed_memory()

    def wake(self) -> None:
        if self._offload:
            self._offload.move_back()
        self._offload, self._has_weights = None, True

    def notes(self) -> list[str]:
        return []

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)

    def save(self, place: str, learners: int) -> Callable[[], SavedModel]:
        """All of the run's `learners` save at once, perhaps on this node. Ray knows of a container's limit."""
        release_freed_memory()  # The copy is made in large blocks, which the gaps left by activations cannot hold.
        ranks_here = learners * ray.train.get_context().get_local_world_size()
        return snapshot(self.model, place, free_bytes=estimate_available_memory() / ranks_here)

    def restore(self, place: str, saved: SavedModel, with_reference: bool) -> None:
        try:
            restore(self.model, place, saved, with_reference=with_reference)
        except StorageError as error:  # The other ranks may be waiting for this one.
            raise RunError(str(error)) from None
        release_freed_memory()


class Learner(Commands):
    """The commands of a policy's learner."""

    model: PolicyModel

    def __init__(
        self, name: str, settings: Settings, stop_ids: list[int], device: torch.device, loss: UserFunction | None = None
    ) -> None:
        self.name = name
        self.settings = settings.models[name]
        is_ppo = settings.algo == "ppo"
        value_lr_factor = settings.ppo.value_lr_factor if is_ppo else None
        self.model = PolicyModel(model_folder(self.settings), self.settings, stop_ids, device, value_lr_factor)
        custom = CustomLoss(loss, settings) if loss else None
        self.trainer = Trainer(self.model, settings, self.settings.learner.micro_batch_tokens, custom)
        self.transports = LocalTransports()
        self._bucket_bytes = int(settings.sync.bucket_mb * 2**20)
        self._initial_checksums = self.checksums()

    def notes(self) -> list[str]:
        return self.model.module.notes

    def step(self, batch: Any) -> dict[str, float]:
        return self.trainer.step(ray.get(batch))

    def compute_logprobs(self, examples: Any, minibatches: int, with_reference: bool) -> list[ForwardOutput]:
        outputs = self.trainer.compute_logprobs(ray.get(examples), minibatches, with_reference)
        return outputs if dist.get_rank() == 0 else []  # Every rank has all of them, and one copy is enough to send.

    def reset_optimizer_and_reference(self) -> None:
        self.trainer.reset_optimizer_and_reference()
        release_freed_memory()

    def probe(self, ids: list[int]) -> list[float]:
        return self.trainer.probe(ids)

    def checksums(self) -> Checksums:
        """A checksum of each trained tensor. Every rank helps to gather, and only rank 0 gets them."""
        found: Checksums = {}
        for names in ([name for name, _ in bucket] for bucket in self.layout().buckets):
            with self.model.gathered(names) as tensors:
                found.update(zip(names, map(checksum, tensors), strict=True) if dist.get_rank() == 0 else ())
        return found

    def weight_probe(self, ids: list[int]) -> WeightProbe:
        return WeightProbe(ids, self.probe(ids), self.checksums(), self._initial_checksums)

    def export(self, destination: str, metadata: dict[str, object]) -> None:
        export(self.model, self.name, self.settings, destination, **metadata)

    def layout(self) -> WeightLayout:
        return WeightLayout.of(self.model.shapes, self.model.dtype, self._bucket_bytes)

    def run_transport(self, call: TransportCall) -> Any:
        """Runs a method of a weight transport's sending side in this worker, and returns its result."""
        worker = LearnerProcess(dist.get_rank(), self.model.device, self.shared_gpu, gather_buckets=self.buckets)
        return self.transports.run(call, worker)

    def buckets(self, layout: WeightLayout, *, are_wanted: bool) -> Iterator[torch.Tensor]:
        """Every rank takes part in gathering, also one that wants no buckets."""
        for bucket in layout.buckets:
            with self.model.gathered([name for name, _ in bucket]) as tensors:
                flats = [flatten(tensors, layout.dtype)] if are_wanted else []
            yield from flats


class RewardLearner(Commands):
    """The commands of a reward model's learner."""

    def __init__(self, name: str, settings: Settings, device: torch.device) -> None:
        self.model = trainer = RewardTrainer(settings.models[name], device)
        self.step, self.export = trainer.step, trainer.export


def serve(
    mailbox: Any,
    name: str,
    settings: Settings,
    stop_ids: list[int] | None,
    credentials: dict[str, str],
    loss: UserFunction | None,
    cards: list[SharedGpu],
) -> None:
    """Without `stop_ids`, the model is a reward model. If it takes turns, `cards` has one for each worker."""
    os.environ.update(credentials)
    context = ray.get_runtime_context()
    ray.get(mailbox.register.remote(context.current_actor, context.get_node_id()))
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.set_num_threads(thread_count(settings, name, ray.train.get_context().get_local_world_size()))
    torch.manual_seed(settings.seed)  # New adapters and heads start alike on every rank.
    cards_here = [it for it in cards if it.node == context.get_node_id()]
    card = cards_here[ray.train.get_context().get_local_rank()] if cards else None
    device = _device_of(card.gpu) if card and card.gpu else ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        keep_nccl_log(Path(context.get_temp_dir(), context.get_session_name(), "logs"))
    if stop_ids is None:
        learner = _attempt(partial(RewardLearner, name, settings, device))
    else:
        learner = _attempt(partial(Learner, name, settings, stop_ids, device, loss))
    answer = learner
    if not isinstance(learner, Exception):
        learner.shared_gpu, answer = card or reserved_gpu(), learner.notes()
    while True:
        command, arguments = ray.get(mailbox.exchange.remote(dist.get_rank(), answer))
        if command == "stop":
            return
        answer = _attempt(partial(learner.perform, command, arguments))
        if callable(answer):  # The command goes on in the background.
            threading.Thread(target=_finish, args=(mailbox, answer), daemon=True).start()
            answer = None


def _device_of(gpu: str) -> torch.device:
    """The worker sees all of its node's GPUs, as NCCL needs for its links between them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return torch.device("cuda", visible.split(",").index(gpu) if visible else int(gpu))


def _finish(mailbox: Any, work: Callable[[], Any]) -> None:
    mailbox.post_outcome.remote(_attempt(work))
    release_freed_memory()


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except RunError as error:
        return error
    except torch.OutOfMemoryError:
        advice = "Lower its learner.micro_batch_tokens, or use learner.gradient_checkpointing, zero=3 or LoRA."
        advice += " On a shared GPU, it may have reached its learner.max_gpu_memory_gb."
        return RuntimeError(f"{traceback.format_exc()}{advice}")
    except Exception:
        return RuntimeError(traceback.format_exc())
