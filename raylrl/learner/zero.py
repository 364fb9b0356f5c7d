"""A model under DeepSpeed: its precision, its shards, its optimiser and its KL reference."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import merge
from raylrl.learner.precision import MasterWeights, dither_
from raylrl.liveness import tick
from raylrl.models.files import fingerprint
from raylrl.models.gpu_allocator import prepare_allocator
from raylrl.models.weights import compute_dtype, stored_dtype, trained_shapes, trained_tensors
from raylrl.records import derive_seed
from raylrl.store.shards import Slice

CPU_BUCKET_ELEMENTS = 2**24  # DeepSpeed's default is 5e8: more memory than a small model itself.


def deepspeed_config(model: ModelSettings, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Master weights and accumulated gradients are fp32 at every stage."""
    learner = model.learner
    zero: dict[str, Any] = {"stage": learner.zero}
    if device == "cpu":
        zero |= {"reduce_bucket_size": CPU_BUCKET_ELEMENTS, "allgather_bucket_size": CPU_BUCKET_ELEMENTS}
    if device == "cuda" and learner.zero == 2:  # A bucket is then reduced while the backward pass goes on, as at 3.
        zero["overlap_comm"] = True
    if learner.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device == "cuda"}
    config: dict[str, Any] = {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # The number of micro-batches varies.
        "gradient_clipping": model.max_grad_norm if learner.zero else 0.0,  # At stage 0, MasterWeights clips.
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler.
    }
    if dtype == torch.bfloat16 and learner.zero:  # At stage 0, DeepSpeed's bf16 mode cannot accumulate in fp32.
        config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        if learner.zero > 1:  # These stages reduce each micro-batch's gradient, which is bf16 already.
            config["communication_data_type"] = "bf16"
    return merge(config, learner.deepspeed)


class Fragment(NamedTuple):
    """The run of a tensor's master weights that this rank has, within `holder`: one of the optimiser's parameters."""

    name: str
    start: int
    length: int
    holder: Tensor
    offset: int

    def slice_of(self, like_holder: Tensor) -> Slice:
        return Slice(self.name, self.start, like_holder.data.view(-1)[self.offset : self.offset + self.length])


class ZeroModel(ABC):
    """Every rank of the default process group must make the same calls, in the same order."""

    def __init__(self, folder: Path, settings: ModelSettings, device: torch.device) -> None:
        # Otherwise DeepSpeed spends seconds probing for compilers, and then compiles a shared-memory op on CPUs.
        deepspeed.ops.__compatible_ops__ = {}
        if device.type == "cuda":
            # DeepSpeed takes this for its GPU's index. Ray lists GPU "10" before "2", but ranks its worker after.
            os.environ["LOCAL_RANK"] = str(device.index or 0)
        prepare_allocator(device, settings.learner.max_gpu_memory_gb)
        deepspeed.init_distributed(dist.get_backend())
        self.device = device
        self.dtype = compute_dtype(settings.dtype, device.type)
        self._settings = settings
        config = deepspeed_config(settings, self.dtype, device.type)
        self.stage = config["zero_optimization"]["stage"]

        model = self._load(folder, config)
        self.shapes = trained_shapes(model)
        self._tensors = trained_tensors(model)
        self.module: Any = self._wrapped(model).train()
        self._optimizer = torch.optim.AdamW(
            self._parameter_groups(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self.engine, *_ = deepspeed.initialize(model=self.module, optimizer=self._optimizer, config=config)
        self._reference: list[Tensor] = []
        self._usual_clip = config["gradient_clipping"] if self.stage else settings.max_grad_norm
        if self.stage == 0:
            self._masters = MasterWeights(self._optimizer, self.dtype)
            self.engine.enable_backward_allreduce = dist.get_world_size() > 1
        if self.dtype == torch.bfloat16:
            base = fingerprint(str(folder))  # A model that is trained again gets other offsets than the first time.
            for it in self.fragments():
                dither_(it.slice_of(it.holder).values, it.start, derive_seed(base, it.name))

    @abstractmethod
    def _pretrained(self, folder: Path, dtype: torch.dtype) -> Any: ...

    @abstractmethod
    def _choose_trained(self, model: Any) -> None:
        """Freezes what is not to be trained."""

    @abstractmethod
    def _wrapped(self, model: Any) -> nn.Module:
        """The module that `engine` calls."""

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self._tensors.values()), "lr_factor": 1.0}]

    def _load(self, folder: Path, config: dict[str, Any]) -> Any:
        lora = self._settings.lora
        is_master_copy = self.stage == 0 and not lora.rank and stored_dtype(folder) == torch.float32
        sharding = HfDeepSpeedConfig(config)  # While this lives, transformers loads straight into ZeRO-3 shards.
        model = self._pretrained(folder, torch.float32 if is_master_copy else self.dtype)
        unset_hf_deepspeed_config()
        del sharding
        self._choose_trained(model)
        for tensor in model.parameters() if is_master_copy else ():
            tensor.data = tensor.data if tensor.requires_grad else tensor.data.to(self.dtype)
        # Without checkpointing, autograd would keep each of a 4-bit model's weights unpacked for the backward pass.
        if self._settings.learner.recomputes_layers or self._settings.quantization == "int4":
            is_offloaded = self._settings.learner.offload_activations and self.device.type == "cuda"
            model.gradient_checkpointing_enable({"use_reentrant": False}, offload=is_offloaded)
        return model

    def forward(self, inputs: Any) -> Any:
        tick("forward")
        outputs = self.engine(inputs)
        if self.stage == 3 and not torch.is_grad_enabled():
            # ZeRO-3 prefetches by a trace of one pass. It would drop a trace without a backward pass in every step.
            coordinator = self.engine.optimizer.parameter_offload.get_param_coordinator()
            if coordinator.is_record_trace():
                coordinator._invalidate_trace()
        return outputs

    def accumulate(self, loss: Tensor) -> None:
        """Adds the gradient of this rank's share of the batch's loss."""
        self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks.

    def update(self, lr: float, max_grad_norm: float | None = None) -> float:
        """Applies the accumulated gradient. Returns its norm before clipping.

        If that is not finite, every rank skips the update, as all of them have the same norm.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        clip = self._usual_clip if max_grad_norm is None else max_grad_norm
        if self.stage == 0:
            self._masters.max_norm = clip
            if self.engine.enable_backward_allreduce:
                self._masters.fill_in_gradients()
            self.engine.step()
            return self._masters.grad_norm
        self.engine.optimizer.clip_grad = clip
        self.engine.step()
        return math.inf if self.engine.optimizer.overflow else float(self.engine.get_global_grad_norm() or 0.0)

    def reset_optimizer(self) -> None:
        for state in self._optimizer.state.values():
            for value in state.values():
                value.zero_()

    def _release_gathered(self) -> None:
        if self.stage == 3:
            self.engine.optimizer.empty_partition_cache()

    @contextmanager
    def gathered(self, names: list[str]) -> Iterator[list[Tensor]]:
        """The named tensors, whole. They are valid only within the context."""
        self._release_gathered()  # A forward pass alone leaves prefetches in flight, for a backward that never comes.
        tensors = [self._tensors[name] for name in names]
        with deepspeed.zero.GatheredParameters(tensors, enabled=self.stage == 3):
            yield [tensor.data for tensor in tensors]

    def master_weight(self, name: str) -> Tensor:
        """The whole tensor in fp32, with the small updates that bf16 has rounded away."""
        tensor = self._tensors[name]
        return safe_get_full_fp32_param(tensor) if self.stage else self._masters[tensor]

    def fragments(self) -> list[Fragment]:
        """This rank's part of every tensor that is trained, a value head included."""
        found = []
        for name, tensor in self._optimized().items():
            if self.stage == 0:
                found.append(Fragment(name, 0, tensor.numel(), self._masters[tensor], 0))
            elif self.stage == 3:
                optimizer = self.engine.optimizer
                group, offset, _ = optimizer.grad_position[optimizer.get_param_id(tensor)]
                found.append(Fragment(name, *_span(tensor), optimizer.fp32_partitioned_groups_flat[group], offset))
            elif mapping := tensor._hp_mapping:
                (holder,) = self._optimizer.param_groups[mapping.param_group_index]["params"]
                own = mapping.lp_fragment_address
                found.append(Fragment(name, own.start, own.numel, holder, mapping.hp_fragment_address.start))
        return found

    def _optimized(self) -> dict[str, Any]:
        return dict(self._tensors)

    def updates_of(self, fragment: Fragment) -> int:
        return int(self._optimizer.state.get(fragment.holder, {}).get("step", 0))

    def adam_state(self, fragment: Fragment) -> dict[str, Tensor]:
        """Adam's state for the fragment's holder. It is made if need be, as AdamW makes it only in its first update."""
        holder = fragment.holder
        if not (state := self._optimizer.state[holder]):
            state["step"] = torch.zeros((), device=holder.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(holder), torch.zeros_like(holder)
        return dict(state)

    def adopt_master_weights(self) -> None:
        """Copies the master weights into the model, after something other than an update has changed them."""
        if self.stage == 3:
            self._release_gathered()
            tensors = self._optimized()
            for it in self.fragments():
                tensors[it.name].ds_tensor.data[: it.length] = it.slice_of(it.holder).values
        elif self.stage:
            self.engine.optimizer.update_lp_params()
        else:
            self._masters.copy_to_model()

    def keep_reference(self) -> None:
        """Keeps the present weights as the KL reference: only the trained tensors, and only this rank's shard."""
        # Each step swaps it in and out, and a GPU copies pinned memory without a detour through a buffer.
        is_offloaded = self._settings.learner.offload and self.device.type == "cuda"
        place: dict[str, Any] = {"device": "cpu", "pin_memory": True} if is_offloaded else {}
        self._reference = [torch.empty_like(shard, **place).copy_(shard) for shard in self._shards()]

    def reference_slices(self) -> list[Slice]:
        """This rank's part of the KL reference. Empty if none is kept."""
        spans = ((name, *_span(tensor)) for name, tensor in self._tensors.items())
        pairs = zip(spans, self._reference, strict=False)
        return [Slice(name, start, kept.view(-1)[:length]) for (name, start, length), kept in pairs]

    def weight_tensors(self) -> list[Tensor]:
        """All that `gathered` reads."""
        self._release_gathered()
        return [*self._tensors.values(), *self._shards()]

    def _shards(self) -> list[Tensor]:
        return [getattr(tensor, "ds_tensor", tensor).data for tensor in self._tensors.values()]


def _span(tensor: Any) -> tuple[int, int]:
    """The first element of this rank's shard, and how many it has before any padding. Only ZeRO-3 shards."""
    if not hasattr(tensor, "ds_tensor"):
        return 0, tensor.numel()
    start = dist.get_rank() * tensor.ds_tensor.ds_numel
    return start, max(min(tensor.ds_tensor.ds_numel, tensor.ds_numel - start), 0)
