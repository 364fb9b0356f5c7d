"""A model under DeepSpeed: its precision, its shards, its optimizer, and the reference weights of its KL penalty.

A *rank* is one of a learner's processes. ZeRO's *stage* says what is sharded over the ranks: nothing at stage 0, the
optimizer's state at 1, the gradients too at 2, and the model's weights as well at 3. The *master weights* are the fp32
copies that the optimizer updates, while the model itself may compute in bf16. DeepSpeed keeps those at stages 1 to 3,
and `MasterWeights` keeps them at stage 0. A `Slice` is a run of one named tensor's elements, as a checkpoint stores it.
"""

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
from raylrl.config.overrides import deep_merge
from raylrl.learner.precision import MasterWeights, dither_
from raylrl.liveness import record_progress
from raylrl.models.files import digest_if_local_path
from raylrl.models.gpu_allocator import prepare_allocator
from raylrl.models.weights import compute_dtype, stored_dtype, trained_shapes, trained_tensors
from raylrl.records import derive_seed
from raylrl.store.shards import Slice

CPU_BUCKET_ELEMENTS = 2**24  # DeepSpeed's default is 5e8, which takes more memory than a small model itself.


def deepspeed_config(model: ModelSettings, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Returns DeepSpeed's config, with the user's `learner.deepspeed` laid over it.

    The master weights and the accumulated gradients are fp32 at every stage.
    """
    stage = model.learner.zero
    zero_options: dict[str, Any] = {"stage": stage}
    if device == "cpu":
        zero_options["reduce_bucket_size"] = CPU_BUCKET_ELEMENTS
        zero_options["allgather_bucket_size"] = CPU_BUCKET_ELEMENTS
    if device == "cuda" and stage == 2:  # Gradients are then reduced while the backward pass goes on, as at stage 3.
        zero_options["overlap_comm"] = True
    if model.learner.offload:
        zero_options["offload_optimizer"] = {"device": "cpu", "pin_memory": device == "cuda"}

    config: dict[str, Any] = {
        "zero_optimization": zero_options,
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed requires a batch size, but raylrl makes the batches itself.
        "managed_gradient_accumulation": False,  # The number of micro-batches varies from update to update.
        "gradient_clipping": model.max_grad_norm if stage > 0 else 0.0,  # At stage 0, `MasterWeights` clips.
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # Use torch's AdamW, as DeepSpeed's CPU Adam needs a compiler.
    }
    if dtype == torch.bfloat16 and stage > 0:  # At stage 0, DeepSpeed's bf16 mode cannot accumulate in fp32.
        config["bf16"] = {"enabled": True}
        config["data_types"] = {"grad_accum_dtype": "fp32"}
        if stage > 1:  # These stages reduce each micro-batch's gradient, which is bf16 already.
            config["communication_data_type"] = "bf16"
    return deep_merge(config, model.learner.deepspeed)


class Fragment(NamedTuple):
    """The run of one tensor's master weights that this rank has. Indices count elements of the flattened tensors."""

    name: str
    """The tensor's name in the model."""
    start: int
    """Where the run starts in the model's tensor."""
    length: int
    holder: Tensor
    """The optimizer's parameter that stores the run. DeepSpeed joins the runs of many tensors into one parameter."""
    offset: int
    """Where the run starts in `holder`."""

    def view_in(self, same_layout: Tensor) -> Slice:
        """Returns a view of this run in `same_layout`.

        That tensor is laid out like the optimizer's parameter, as each of Adam's moments is.
        """
        values = same_layout.data.view(-1)[self.offset : self.offset + self.length]
        return Slice(self.name, self.start, values)

    def master_weights(self) -> Slice:
        """Returns a view of this run of the master weights."""
        return self.view_in(self.holder)


class ZeroModel(ABC):
    """A model and its optimizer. Every rank of the default process group must make the same calls in the same order."""

    def __init__(self, folder: Path, settings: ModelSettings, device: torch.device) -> None:
        # Otherwise DeepSpeed spends seconds probing for compilers, and then compiles a shared-memory op on CPUs.
        deepspeed.ops.__compatible_ops__ = {}
        if device.type == "cuda":
            # DeepSpeed takes LOCAL_RANK for its GPU's index, but Ray's local ranks need not follow its list of GPUs:
            # Ray lists GPU "10" before GPU "2", and yet ranks the worker on "10" after the worker on "2".
            os.environ["LOCAL_RANK"] = str(device.index or 0)
        prepare_allocator(device, settings.learner.max_gpu_memory_gb)
        deepspeed.init_distributed(dist.get_backend())
        self.device = device
        self.dtype = compute_dtype(settings.dtype, device.type)
        self._settings = settings
        config = deepspeed_config(settings, self.dtype, device.type)
        self.zero_stage = config["zero_optimization"]["stage"]

        model = self._load(folder, config)
        self.trained_shapes = trained_shapes(model)
        self._tensors = trained_tensors(model)  # These are the model's trained tensors, by name.
        self.module: Any = self._build_module(model).train()
        self._optimizer = torch.optim.AdamW(
            self._parameter_groups(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self.engine, *_ = deepspeed.initialize(model=self.module, optimizer=self._optimizer, config=config)
        # `store_reference_weights` puts this rank's shard of each trained tensor here.
        self._reference: list[Tensor] = []

        if self.zero_stage == 0:
            self._default_max_grad_norm = settings.max_grad_norm
            self._masters = MasterWeights(self._optimizer, self.dtype)
            self.engine.enable_backward_allreduce = dist.get_world_size() > 1  # A single rank has nothing to sum.
        else:
            self._default_max_grad_norm = config["gradient_clipping"]
        if self.dtype == torch.bfloat16:
            self._dither_master_weights(folder)

    @abstractmethod
    def _load_pretrained(self, folder: Path, dtype: torch.dtype) -> Any:
        """Returns the transformers model that `folder` holds, in `dtype`."""

    @abstractmethod
    def _choose_trained(self, model: Any) -> None:
        """Freezes the tensors that are not to be trained."""

    @abstractmethod
    def _build_module(self, model: Any) -> nn.Module:
        """Returns the module that `forward` calls, built around the transformers model."""

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the optimizer's groups of parameters. A group's `lr_factor` multiplies the learning rate."""
        return [{"params": list(self._tensors.values()), "lr_factor": 1.0}]

    def _optimized_tensors(self) -> dict[str, Any]:
        """Returns every tensor that the optimizer updates, by name. A subclass may have more than the model's own."""
        return dict(self._tensors)

    def _load(self, folder: Path, config: dict[str, Any]) -> Any:
        """Returns the transformers model, with its trained tensors chosen and any gradient checkpointing turned on."""
        # At stage 0, the master weights are made from the loaded tensors. So a model that is stored in fp32 is loaded
        # in fp32, and keeps its full precision there.
        uses_lora = bool(self._settings.lora.rank)  # The loaded tensors are then frozen, and need no master weights.
        keeps_fp32 = self.zero_stage == 0 and not uses_lora and stored_dtype(folder) == torch.float32
        sharded_loading = HfDeepSpeedConfig(config)  # While this object lives, transformers loads into ZeRO-3 shards.
        model = self._load_pretrained(folder, torch.float32 if keeps_fp32 else self.dtype)
        unset_hf_deepspeed_config()
        del sharded_loading

        self._choose_trained(model)
        if keeps_fp32:
            for tensor in model.parameters():
                if not tensor.requires_grad:  # `MasterWeights` converts the trained tensors, once it has copied them.
                    tensor.data = tensor.data.to(self.dtype)

        learner = self._settings.learner
        # Without checkpointing, autograd would keep each of a 4-bit model's weights unpacked for the backward pass.
        if learner.uses_gradient_checkpointing or self._settings.quantization == "int4":
            is_offloaded = learner.offload_activations and self.device.type == "cuda"
            model.gradient_checkpointing_enable({"use_reentrant": False}, offload=is_offloaded)
        return model

    def _dither_master_weights(self, folder: Path) -> None:
        """Moves the master weights slightly off bf16's grid, so that small updates reach the model from the start."""
        # The seed is a digest of the model's files. So if a trained model is trained further, it gets new offsets.
        model_seed = digest_if_local_path(str(folder))
        for fragment in self.fragments():
            seed = derive_seed(model_seed, fragment.name)
            dither_(fragment.master_weights().values, fragment.start, seed)

    # Training.

    def forward(self, inputs: Any) -> Any:
        """Returns the module's output for `inputs`."""
        record_progress("forward")  # This tells the driver's watchdog that the process is working, and does not hang.
        outputs = self.engine(inputs)
        if self.zero_stage == 3 and not torch.is_grad_enabled():
            # ZeRO-3 prefetches weights by a trace that it records of one pass. A trace that lacks the backward pass
            # would be found wrong and dropped in every step, so such a trace is thrown away now.
            coordinator = self.engine.optimizer.parameter_offload.get_param_coordinator()
            if coordinator.is_record_trace():
                coordinator._invalidate_trace()
        return outputs

    def accumulate_gradient(self, loss: Tensor) -> None:
        """Adds the gradient of `loss`, which is this rank's share of a sum over the whole batch."""
        # DeepSpeed averages over the ranks, which the factor undoes. It must not divide by the micro-batches either.
        self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)

    def optimizer_step(self, lr: float, max_grad_norm: float | None = None) -> float:
        """Applies the accumulated gradient, and returns its norm before clipping.

        If the norm is not finite, every rank skips the update, as all of them have the same norm.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        if max_grad_norm is None:
            max_grad_norm = self._default_max_grad_norm

        if self.zero_stage == 0:
            self._masters.max_norm = max_grad_norm
            if self.engine.enable_backward_allreduce:
                self._masters.fill_in_gradients()
            self.engine.step()
            return self._masters.grad_norm

        self.engine.optimizer.clip_grad = max_grad_norm
        self.engine.step()
        if self.engine.optimizer.overflow:
            return math.inf
        return float(self.engine.get_global_grad_norm() or 0.0)

    def reset_optimizer(self) -> None:
        """Sets Adam's moments and its counts of updates to zero."""
        for parameter_state in self._optimizer.state.values():
            for tensor in parameter_state.values():
                tensor.zero_()

    # Reading whole tensors. Under ZeRO-3, a parameter's `ds_tensor` is this rank's shard of it.

    @contextmanager
    def gathered(self, names: list[str]) -> Iterator[list[Tensor]]:
        """Yields the named tensors of the model, whole. They are valid only within the context."""
        self._release_gathered()  # A forward pass alone leaves prefetches in flight, for a backward that never comes.
        tensors = [self._tensors[name] for name in names]
        with deepspeed.zero.GatheredParameters(tensors, enabled=self.zero_stage == 3):
            yield [tensor.data for tensor in tensors]

    def _release_gathered(self) -> None:
        """Frees the whole copies of sharded tensors that ZeRO-3 may still hold."""
        if self.zero_stage == 3:
            self.engine.optimizer.empty_partition_cache()

    def whole_master_weight(self, name: str) -> Tensor:
        """Returns the whole named tensor in fp32, with the small updates that bf16 has rounded away."""
        tensor = self._tensors[name]
        if self.zero_stage == 0:
            return self._masters[tensor]
        return safe_get_full_fp32_param(tensor)

    def weight_tensors(self) -> list[Tensor]:
        """Returns all the tensors that `gathered` reads: the trained parameters, and this rank's shards of them."""
        self._release_gathered()
        return [*self._tensors.values(), *self._shards()]

    def _shards(self) -> list[Tensor]:
        """Returns this rank's shard of each trained tensor. Below stage 3, that is the whole tensor."""
        return [getattr(tensor, "ds_tensor", tensor).data for tensor in self._tensors.values()]

    # This rank's part of a checkpoint.

    def fragments(self) -> list[Fragment]:
        """Returns this rank's part of the master weights of every optimized tensor, including any value head."""
        fragments = []
        for name, tensor in self._optimized_tensors().items():
            if self.zero_stage == 0:
                fragments.append(Fragment(name, start=0, length=tensor.numel(), holder=self._masters[tensor], offset=0))
            elif self.zero_stage == 3:
                zero_optimizer = self.engine.optimizer
                # `grad_position` says in which of the optimizer's flat parameters a tensor's shard lies, and where.
                group_index, offset, _ = zero_optimizer.grad_position[zero_optimizer.get_param_id(tensor)]
                start, length = _span_of_shard(tensor)
                flat_parameter = zero_optimizer.fp32_partitioned_groups_flat[group_index]
                fragments.append(Fragment(name, start, length, flat_parameter, offset))
            elif tensor._hp_mapping:  # At stages 1 and 2, a tensor has no mapping if other ranks have all of it.
                mapping = tensor._hp_mapping
                (flat_parameter,) = self._optimizer.param_groups[mapping.param_group_index]["params"]
                in_model = mapping.lp_fragment_address  # DeepSpeed's "lp" is low precision, and "hp" is high.
                in_optimizer = mapping.hp_fragment_address
                fragments.append(
                    Fragment(name, in_model.start, in_model.numel, flat_parameter, offset=in_optimizer.start)
                )
        return fragments

    def update_count_of(self, fragment: Fragment) -> int:
        """Returns how many updates Adam has made to the fragment."""
        state = self._optimizer.state.get(fragment.holder, {})
        return int(state.get("step", 0))

    def adam_state(self, fragment: Fragment) -> dict[str, Tensor]:
        """Returns Adam's state for the parameter that holds the fragment.

        If there is no state yet, this creates it, because AdamW does so only in its first update.
        """
        flat_parameter = fragment.holder
        state = self._optimizer.state[flat_parameter]
        if not state:
            state["step"] = torch.zeros((), device=flat_parameter.device)
            state["exp_avg"] = torch.zeros_like(flat_parameter)
            state["exp_avg_sq"] = torch.zeros_like(flat_parameter)
        return dict(state)

    def copy_master_weights_to_model(self) -> None:
        """Copies the master weights into the model, after something other than an update has changed them."""
        if self.zero_stage == 0:
            self._masters.copy_to_model()
        elif self.zero_stage == 3:
            self._release_gathered()
            tensors = self._optimized_tensors()
            for fragment in self.fragments():
                shard = tensors[fragment.name].ds_tensor
                shard.data[: fragment.length] = fragment.master_weights().values
        else:
            self.engine.optimizer.update_lp_params()  # "lp" means the low-precision tensors, which are the model's.

    # The reference of the KL penalty.

    def store_reference_weights(self) -> None:
        """Keeps the present weights as the KL reference: only the trained tensors, and only this rank's shards."""
        placement: dict[str, Any] = {}
        if self._settings.learner.offload and self.device.type == "cuda":
            # Each step swaps the reference in and out, and a GPU copies pinned memory with no detour through a buffer.
            placement = {"device": "cpu", "pin_memory": True}
        self._reference = [torch.empty_like(shard, **placement).copy_(shard) for shard in self._shards()]

    def reference_slices(self) -> list[Slice]:
        """Returns views of this rank's part of the KL reference. The list is empty if no reference is kept."""
        if not self._reference:
            return []
        slices = []
        for (name, tensor), reference_shard in zip(self._tensors.items(), self._reference, strict=True):
            start, length = _span_of_shard(tensor)
            slices.append(Slice(name, start, reference_shard.view(-1)[:length]))
        return slices


def _span_of_shard(tensor: Any) -> tuple[int, int]:
    """Returns the index at which this rank's shard of `tensor` starts, and the shard's length without its padding."""
    if not hasattr(tensor, "ds_tensor"):  # Only ZeRO-3 shards the model's tensors, and it puts the shard there.
        return 0, tensor.numel()
    padded_length = tensor.ds_tensor.ds_numel
    start = dist.get_rank() * padded_length
    elements_left = max(tensor.ds_numel - start, 0)
    return start, min(padded_length, elements_left)
