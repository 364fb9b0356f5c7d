"""What each Ray Train worker of a learner runs: it loads the model, and then carries out the driver's commands.

A command names a method of `Learner` or `RewardLearner`. It arrives through the `Mailbox` actor, and every worker gets
it. A worker's *rank* is its number in the group. A learner may take turns on its GPUs with other models, such as the
engines that sample. It then *sleeps* between its turns, with its tensors moved to host memory.

A *transport* is one way to send the weights to the engines, such as an NCCL broadcast. A checkpoint's folder is on
disk or in a bucket.
"""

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

from raylrl.actors.cpu import cpu_threads_per_process, release_freed_memory
from raylrl.cluster.replica import SharedGpu, reserved_gpu
from raylrl.config.settings import Settings
from raylrl.errors import RunError, StorageError
from raylrl.learner.custom import CustomLoss
from raylrl.learner.policy_model import PolicyModel
from raylrl.learner.reward_trainer import RewardTrainer
from raylrl.learner.snapshot import export_model, restore_checkpoint, take_snapshot
from raylrl.learner.trainer import Trainer
from raylrl.learner.zero import ZeroModel
from raylrl.models.merge import merged_model_folder
from raylrl.models.offload import Offload, tensors_reachable_from
from raylrl.records import ForwardOutput
from raylrl.store.checkpoints import SavedModel
from raylrl.sync.channel import write_nccl_log_to
from raylrl.sync.layout import Checksums, WeightLayout, WeightProbe
from raylrl.sync.messages import TransportCall
from raylrl.sync.routes import LocalTransports
from raylrl.sync.tensors import checksum, pack_bucket
from raylrl.sync.transport import LearnerProcess
from raylrl.tasks.user_code import UserFunction

BYTES_PER_MB = 2**20
OUT_OF_MEMORY_ADVICE = (
    "Lower its learner.micro_batch_tokens, or use learner.gradient_checkpointing, zero=3 or LoRA. "
    "On a shared GPU, it may have reached its learner.max_gpu_memory_gb."
)


class _CommonCommands:
    """The commands that all learners have. Every rank gets each command, and the driver sees rank 0's answer."""

    model: ZeroModel
    shared_gpu: SharedGpu | None = None
    """This worker's node and GPU, shared or not. An engine there gets its weights from this worker."""
    _offload: Offload | None = None
    """Holds the tensors that were moved to host memory. It is None while the learner is awake."""
    _are_weights_on_device = True
    """Whether the trained weights are on the device, which they may be even while the learner sleeps."""

    def perform(self, command: str, arguments: tuple[Any, ...]) -> Any:
        """Calls the method named `command`, and returns its result.

        Raises RunError if the learner is asleep and the command needs it awake.
        """
        needs_only_weights = command == "run_transport"
        can_run_asleep = command in ("sleep", "wake") or (needs_only_weights and self._are_weights_on_device)
        if self._offload and not can_run_asleep:
            raise RunError(f"it is asleep, and was asked to {command}.")
        return getattr(self, command)(*arguments)

    def sleep(self, keeps_weights: bool) -> None:
        """Frees the GPU for another model. With `keeps_weights`, the weights stay, to be handed to the engines."""
        if self._offload is None:
            self._offload = Offload(self.model.device)
        self._are_weights_on_device = keeps_weights
        all_tensors = tensors_reachable_from(self.model)  # This finds the gradients and the optimizer's state too.
        staying_tensors = self.model.weight_tensors() if keeps_weights else []
        self._offload.move_out(all_tensors, keep=staying_tensors)
        release_freed_memory()

    def wake(self) -> None:
        """Moves everything back to the GPU."""
        if self._offload:
            self._offload.move_back()
        self._offload = None
        self._are_weights_on_device = True

    def notes(self) -> list[str]:
        """Returns what the user should be told once the learner has started."""
        return []

    def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` in this worker, with the learner as its first argument, and returns the result."""
        return function(self, *arguments)

    def save(self, checkpoint_folder: str, learner_count: int) -> Callable[[], SavedModel]:
        """Copies this rank's part of a checkpoint, and returns a function that writes it to `checkpoint_folder`.

        `learner_count` counts the run's learners. They all save at once, perhaps on this node, so they have to
        share its free memory.
        """
        release_freed_memory()  # The copy is made in large blocks, which do not fit in the gaps that activations left.
        ranks_on_this_node = learner_count * ray.train.get_context().get_local_world_size()
        free_bytes = estimate_available_memory()  # Ray's estimate takes a container's limit into account.
        return take_snapshot(self.model, checkpoint_folder, free_bytes=free_bytes / ranks_on_this_node)

    def restore(self, checkpoint_folder: str, saved: SavedModel, with_reference: bool) -> None:
        """Loads a checkpoint, and with `with_reference` also the reference weights of the KL penalty.

        `saved` is the checkpoint's record of this model: the shapes of its tensors, and the files that hold them.
        """
        try:
            restore_checkpoint(self.model, checkpoint_folder, saved, with_reference=with_reference)
        except StorageError as error:
            # The driver takes a StorageError to be recoverable, but here the other ranks may be waiting for this one.
            raise RunError(str(error)) from None
        release_freed_memory()


class Learner(_CommonCommands):
    """The commands of the learner of a policy, which is a language model that is being trained."""

    model: PolicyModel

    def __init__(
        self, name: str, settings: Settings, stop_ids: list[int], device: torch.device, loss: UserFunction | None = None
    ) -> None:
        self.name = name
        self.settings = settings.models[name]
        value_lr_factor = settings.ppo.value_lr_factor if settings.algo == "ppo" else None  # Only PPO has a value head.
        # The folder has the model's files, with any starting adapter merged into the weights.
        self.model = PolicyModel(merged_model_folder(self.settings), self.settings, stop_ids, device, value_lr_factor)
        custom_loss = CustomLoss(loss, settings) if loss else None
        self.trainer = Trainer(self.model, settings, self.settings.learner.micro_batch_tokens, custom_loss)
        self.transports = LocalTransports()
        self._bucket_bytes = int(settings.sync.bucket_mb * BYTES_PER_MB)
        self._initial_checksums = self.checksums()  # A new engine loads the same files, so it starts with these.

    def notes(self) -> list[str]:
        return self.model.module.notes

    # Training.

    def step(self, batch_ref: Any) -> dict[str, float]:
        """Trains on a `Batch` in Ray's object store, and returns the step's metrics."""
        return self.trainer.step(ray.get(batch_ref))

    def compute_logprobs(self, examples_ref: Any, minibatches: int, with_reference: bool) -> list[ForwardOutput]:
        """Returns a forward pass over a list of examples in Ray's object store.

        The examples are packed as a step with that many `minibatches` packs them, so that the log-probs round alike.
        """
        outputs = self.trainer.compute_logprobs(ray.get(examples_ref), minibatches, with_reference)
        return outputs if dist.get_rank() == 0 else []  # Every rank has all of them, and one copy is enough to send.

    def reset_optimizer_and_reference(self) -> None:
        """Forgets the optimizer's momentum, and makes the present weights the reference of the KL penalty."""
        self.trainer.reset_optimizer_and_reference()
        release_freed_memory()

    def export(self, destination: str, metadata: dict[str, object]) -> None:
        """Writes the model as a Hugging Face folder."""
        export_model(self.model, self.name, self.settings, destination, **metadata)

    # Sending weights to the engines. A *bucket* is a group of tensors that are sent together, as one flat tensor.

    def weight_layout(self) -> WeightLayout:
        """Returns the names and shapes of the trained tensors, sorted into buckets."""
        return WeightLayout.from_shapes(self.model.trained_shapes, self.model.dtype, self._bucket_bytes)

    def run_transport(self, call: TransportCall) -> Any:
        """Runs a method of a weight transport's sending side in this worker, and returns its result."""
        worker = LearnerProcess(dist.get_rank(), self.model.device, self.shared_gpu, gather_buckets=self.gather_buckets)
        return self.transports.run(call, worker)

    def gather_buckets(self, layout: WeightLayout, *, this_worker_sends: bool) -> Iterator[torch.Tensor]:
        """Yields each bucket as one flat tensor, or yields nothing if `this_worker_sends` is false.

        Even a rank that wants no buckets must run this iterator to its end, as all ranks gather each bucket together.
        """
        for bucket in layout.shapes_by_bucket:
            names = [name for name, _shape in bucket]
            with self.model.gathered(names) as tensors:
                flat_bucket = pack_bucket(tensors, layout.dtype) if this_worker_sends else None
            if flat_bucket is not None:  # It is yielded only after the gathered tensors have been freed.
                yield flat_bucket

    def sequence_logprobs(self, ids: list[int]) -> list[float]:
        """Returns the log-prob of each token of `ids` after the first."""
        return self.trainer.sequence_logprobs(ids)

    def checksums(self) -> Checksums:
        """Returns a checksum of each trained tensor on rank 0. The other ranks help to gather, and return none."""
        checksums: Checksums = {}
        for bucket in self.weight_layout().shapes_by_bucket:
            names = [name for name, _shape in bucket]
            with self.model.gathered(names) as tensors:
                if dist.get_rank() == 0:
                    checksums.update(zip(names, map(checksum, tensors), strict=True))
        return checksums

    def weight_probe(self, ids: list[int]) -> WeightProbe:
        """Returns the log-probs and checksums by which an engine verifies that it has this learner's weights."""
        return WeightProbe(ids, self.sequence_logprobs(ids), self.checksums(), self._initial_checksums)


class RewardLearner(_CommonCommands):
    """The commands of a reward model's learner."""

    model: RewardTrainer

    def __init__(self, name: str, settings: Settings, device: torch.device) -> None:
        self.model = RewardTrainer(settings.models[name], device)

    def step(self, pairs: list[tuple[str, str]], lr: float) -> dict[str, float]:
        """Makes one update on pairs of a chosen and a rejected text, and returns its metrics."""
        return self.model.step(pairs, lr)

    def export(self, destination: str) -> None:
        """Writes the model as a Hugging Face folder."""
        self.model.export(destination)


def serve(
    mailbox: Any,
    name: str,
    settings: Settings,
    stop_ids: list[int] | None,
    credentials: dict[str, str],
    loss: UserFunction | None,
    shared_gpus: list[SharedGpu],
) -> None:
    """Loads the model `name` in this worker, and then answers the mailbox's commands until it is told to stop.

    Without `stop_ids`, the model is a reward model. `credentials` are environment variables, and `loss` is the user's
    own loss, if any. `shared_gpus` has one GPU for each worker if the learner takes turns, and is otherwise empty.
    """
    os.environ.update(credentials)
    ray_context = ray.get_runtime_context()
    ray.get(mailbox.register.remote(ray_context.current_actor, ray_context.get_node_id()))
    _configure_torch(name, settings)

    assigned_gpu = _gpu_of_this_worker(shared_gpus)
    device = _device_of(assigned_gpu)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        write_nccl_log_to(Path(ray_context.get_temp_dir(), ray_context.get_session_name(), "logs"))

    if stop_ids is None:
        learner = _result_or_error(partial(RewardLearner, name, settings, device))
    else:
        learner = _result_or_error(partial(Learner, name, settings, stop_ids, device, loss))
    if isinstance(learner, Exception):
        answer: Any = learner  # The driver ends the group when it gets this.
    else:
        learner.shared_gpu = assigned_gpu or reserved_gpu()  # Unless it takes turns, Ray has reserved its GPU.
        answer = learner.notes()

    while True:
        command, arguments = ray.get(mailbox.answer_and_wait_for_command.remote(dist.get_rank(), answer))
        if command == "stop":
            return
        answer = _result_or_error(partial(learner.perform, command, arguments))
        if callable(answer):  # The command has returned the rest of its work, which goes on in the background.
            threading.Thread(target=_finish_in_background, args=(mailbox, answer), daemon=True).start()
            answer = None


def _configure_torch(name: str, settings: Settings) -> None:
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this set.
        torch.use_deterministic_algorithms(True)
    workers_on_this_node = ray.train.get_context().get_local_world_size()
    torch.set_num_threads(cpu_threads_per_process(settings, name, workers_on_this_node))
    torch.manual_seed(settings.seed)  # New adapters and heads then start alike on every rank.


def _gpu_of_this_worker(shared_gpus: list[SharedGpu]) -> SharedGpu | None:
    """Returns which of `shared_gpus` this worker is to use, or None if the learner does not take turns."""
    if not shared_gpus:
        return None
    this_node = ray.get_runtime_context().get_node_id()
    gpus_on_this_node = [shared_gpu for shared_gpu in shared_gpus if shared_gpu.node == this_node]
    return gpus_on_this_node[ray.train.get_context().get_local_rank()]


def _device_of(assigned_gpu: SharedGpu | None) -> torch.device:
    """Returns the torch device of the GPU that the worker was assigned, or else the device that Ray Train chose."""
    if assigned_gpu is None or not assigned_gpu.device_id:
        return ray.train.torch.get_device()
    # The worker sees all of its node's GPUs, because NCCL needs that to link them. `device_id` is an id as in
    # CUDA_VISIBLE_DEVICES, and torch numbers the GPUs by their position in that list.
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus:
        return torch.device("cuda", visible_gpus.split(",").index(assigned_gpu.device_id))
    return torch.device("cuda", int(assigned_gpu.device_id))


def _finish_in_background(mailbox: Any, work: Callable[[], Any]) -> None:
    mailbox.post_outcome.remote(_result_or_error(work))
    release_freed_memory()


def _result_or_error(work: Callable[[], Any]) -> Any:
    """Returns the result of `work`, or the error that it raised. An unexpected error is returned with its traceback."""
    try:
        return work()
    except RunError as error:  # These are raylrl's own, and their messages are written for the user.
        return error
    except torch.OutOfMemoryError:
        return RuntimeError(traceback.format_exc() + OUT_OF_MEMORY_ADVICE)
    except Exception:
        return RuntimeError(traceback.format_exc())
