"""A model under DeepSpeed: its precision, its shards and its optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import merge
from raylrl.models.weights import add_lora, compute_dtype, trained_shapes, trained_tensors

CPU_BUCKET_ELEMENTS = 2**24  # DeepSpeed's default is 5e8: more memory than a small model itself.


def deepspeed_config(model: ModelSettings, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Master weights and accumulated gradients are fp32 at every stage."""
    learner = model.learner
    zero: dict[str, Any] = {"stage": learner.zero}
    if device == "cpu":
        zero |= {"reduce_bucket_size": CPU_BUCKET_ELEMENTS, "allgather_bucket_size": CPU_BUCKET_ELEMENTS}
    if learner.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device == "cuda"}
    config: dict[str, Any] = {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # The number of micro-batches varies.
        "gradient_clipping": model.max_grad_norm if learner.zero else 0.0,  # See _clip_gradients.
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler.
    }
    if dtype == torch.bfloat16 and learner.zero:
        config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    elif dtype == torch.bfloat16:  # At stage 0, DeepSpeed's bf16 mode cannot accumulate in fp32.
        config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []}
    return merge(config, learner.deepspeed)


class ZeroModel(ABC):
    """Every rank of the default process group must make the same calls, in the same order."""

    def __init__(self, folder: Path, settings: ModelSettings, device: torch.device) -> None:
        # Otherwise DeepSpeed compiles a shared-memory op on CPUs, and fails where there is no compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
        self.device = device
        self.dtype = compute_dtype(settings.dtype, device.type)
        self._settings = settings
        config = deepspeed_config(settings, self.dtype, device.type)
        self._stage = config["zero_optimization"]["stage"]

        model = self._load(folder, config)
        self.shapes = trained_shapes(model)
        self._tensors = trained_tensors(model)
        self.module: Any = self._wrapped(model).train()
        self._optimizer = torch.optim.AdamW(
            self._parameter_groups(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self.engine, *_ = deepspeed.initialize(model=self.module, optimizer=self._optimizer, config=config)
        self._grad_norm = 0.0
        self._usual_clip = self._clip = config["gradient_clipping"] if self._stage else settings.max_grad_norm
        if self._stage == 0:
            self._optimizer.register_step_pre_hook(self._clip_gradients)
            self.engine.enable_backward_allreduce = dist.get_world_size() > 1

    @abstractmethod
    def _pretrained(self, folder: Path, dtype: torch.dtype) -> Any: ...

    @abstractmethod
    def _wrapped(self, model: Any) -> nn.Module:
        """The module that `engine` calls."""

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self._tensors.values()), "lr_factor": 1.0}]

    def _load(self, folder: Path, config: dict[str, Any]) -> Any:
        lora = self._settings.lora
        is_master_copy = self._stage == 0 and not lora.rank
        sharding = HfDeepSpeedConfig(config)  # While this lives, transformers loads straight into ZeRO-3 shards.
        model = self._pretrained(folder, torch.float32 if is_master_copy else self.dtype)
        unset_hf_deepspeed_config()
        del sharding
        self.lora_config = add_lora(model, lora) if lora.rank else None
        if self._stage == 0:
            for tensor in trained_tensors(model).values():
                tensor.data = tensor.data.float()
        if self._settings.learner.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def accumulate(self, loss: Tensor) -> None:
        """Adds the gradient of this rank's share of the batch's loss."""
        self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks.

    def update(self, lr: float, max_grad_norm: float | None = None) -> float:
        """Applies the accumulated gradient. Returns its norm before clipping."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._clip = self._usual_clip if max_grad_norm is None else max_grad_norm
        if self._stage:
            self.engine.optimizer.clip_grad = self._clip
        self.engine.step()
        return float(self.engine.get_global_grad_norm() or 0.0) if self._stage else self._grad_norm

    def _clip_gradients(self, *hook_arguments: Any) -> None:
        # DeepSpeed can clip at stage 0, but then does not tell the norm.
        tensors = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        norm = torch.nn.utils.get_total_norm([it.grad for it in tensors if it.grad is not None], foreach=True)
        self._grad_norm = norm.item()
        if 0 < self._clip < self._grad_norm:
            torch.nn.utils.clip_grads_with_norm_(tensors, self._clip, norm, foreach=True)

    def reset_optimizer(self) -> None:
        for state in self._optimizer.state.values():
            for value in state.values():
                value.zero_()

    def _release_gathered(self) -> None:
        if self._stage == 3:
            self.engine.optimizer.empty_partition_cache()

    @contextmanager
    def gathered(self, names: list[str]) -> Iterator[list[Tensor]]:
        """The named tensors, whole. They are valid only within the context."""
        self._release_gathered()  # A forward pass alone leaves prefetches in flight, for a backward that never comes.
        tensors = [self._tensors[name] for name in names]
        with deepspeed.zero.GatheredParameters(tensors, enabled=self._stage == 3):
            yield [tensor.data for tensor in tensors]

    def master_weight(self, name: str) -> Tensor:
        """The whole tensor in fp32, with the small updates that bf16 has rounded away."""
        tensor = self._tensors[name]
        return safe_get_full_fp32_param(tensor) if self._stage else tensor.data
