"""Sets up the Ray Train job whose workers are one model's learner. `LearnerGroup` runs it, and sends it commands.

raylrl uses Ray Train only to place the workers and to join them in a torch process group. Batches, checkpoints and
restarts are all the driver's business, so Ray Train's own features for those are turned off.
"""

import logging
import os
import tempfile
import uuid
from dataclasses import dataclass
from typing import Any

from raylrl.actors.cpu import ENV_VARS_TO_KEEP_FREED_MEMORY
from raylrl.cluster.jobs import actor_credentials
from raylrl.cluster.replica import SharedGpu
from raylrl.cluster.resources import learner_resources
from raylrl.config.settings import Settings
from raylrl.imports import gc_paused_for_imports
from raylrl.tasks.user_code import UserFunction

NODE_ID_LABEL = "ray.io/node-id"  # Ray gives each node this label, by which an actor can be sent to that node.


def configure_ray_train(settings: Settings) -> None:
    """Sets the environment variables that Ray Train reads in the driver, unless the user has set them."""
    # By default Ray Train withdraws its request for nodes after a minute, which is less than a node takes to boot.
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(settings.timeouts.start_s))
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # The driver watches for preemption itself.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")  # A stop or a restart waits for this poll.


@dataclass(frozen=True)
class LearnerJob:
    """Everything that Ray Train needs to start the learner of the model `name`."""

    name: str
    settings: Settings
    mailbox: Any
    """The handle of the `Mailbox` actor, from which the workers take their commands."""
    stop_ids: list[int] | None
    """The tokens that end a reply, or None if the model is a reward model."""
    custom_loss: UserFunction | None
    shared_gpus: list[SharedGpu]
    """One GPU for each worker, if the learner is colocated with other models and they alternate on the GPUs.

    Otherwise this is empty.
    """

    def run(self) -> None:
        """Starts the workers, and blocks until they have ended. Raises Ray Train's error if they failed."""
        with tempfile.TemporaryDirectory(prefix="raylrl-train-") as storage:
            self._trainer(storage).fit()

    def _trainer(self, storage: str) -> Any:
        with gc_paused_for_imports():
            from ray.train import FailureConfig, RunConfig
            from ray.train.torch import TorchConfig, TorchTrainer
            from ray.train.v2._internal.callbacks import DatasetsCallback

        class TrainerWithoutDatasets(TorchTrainer):
            """Leaves out the callback that would start a process to manage data sets, of which there are none."""

            def _create_default_callbacks(self) -> list[Any]:
                callbacks = super()._create_default_callbacks()
                return [callback for callback in callbacks if not isinstance(callback, DatasetsCallback)]

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Its errors reach the user through raylrl's own.
        uses_gpus = bool(self.settings.models[self.name].learner.gpus)
        backend = None  # Ray Train then chooses NCCL if the workers reserve GPUs, and otherwise gloo.
        environment: dict[str, str] = {}
        if not uses_gpus:
            environment = ENV_VARS_TO_KEEP_FREED_MEMORY
        elif self.shared_gpus:
            # These workers use GPUs without reserving any, so Ray would hide all GPUs from them, and choose gloo.
            environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            backend = "nccl"

        credentials = actor_credentials(self.settings)  # Environment variables, to read and write models.
        serve_arguments = (
            self.mailbox,
            self.name,
            self.settings,
            self.stop_ids,
            credentials,
            self.custom_loss,
            self.shared_gpus,
        )

        def run_in_each_worker() -> None:
            if not uses_gpus:
                os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed chooses its device when it is imported.
            with gc_paused_for_imports():
                from raylrl.learner.worker import serve

            serve(*serve_arguments)

        return TrainerWithoutDatasets(
            run_in_each_worker,
            torch_config=TorchConfig(backend=backend, timeout_s=int(self.settings.timeouts.step_s)),
            scaling_config=self._scaling_config(),
            run_config=RunConfig(
                name=f"{self.name}-{uuid.uuid4().hex[:8]}",
                storage_path=storage,  # Ray Train requires such a folder, but raylrl stores nothing there.
                worker_runtime_env={"env_vars": environment},
                failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),  # Only the driver restarts.
            ),
        )

    def _scaling_config(self) -> Any:
        """Returns what the workers need. Ray Train makes it one placement group, on as few nodes as it can."""
        from ray.train import ScalingConfig

        required = learner_resources(self.settings, self.name)
        label_selector: Any = None
        if self.shared_gpus:  # Each worker has to be on the node that has its GPU.
            label_selector = [{NODE_ID_LABEL: shared_gpu.node} for shared_gpu in self.shared_gpus]
        elif required.labels:  # The settings restrict the learner to nodes with these labels.
            label_selector = required.labels
        return ScalingConfig(
            num_workers=required.process_count,
            use_gpu=required.gpus_per_process > 0,
            resources_per_worker=required.bundle,  # This is the placement group's bundle for one process.
            label_selector=label_selector,
        )
