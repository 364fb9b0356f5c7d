"""A policy (a language model that is being trained) under DeepSpeed: its log-probs, its values, and its KL reference.

The model's input is a `Pack`, a micro-batch's sequences in one row. In shapes, [trained] counts the tokens of the pack
that get a loss.

The base class, `ZeroModel`, loads the model and sets up DeepSpeed. `self.module` is the `LogProbModel` that
`_build_module` returns. `_shards` gives this rank's part of each trained tensor, and `_reference` is the copy of those
parts that `store_reference_weights` made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from raylrl.config.models import ModelSettings
from raylrl.learner.compiling import Compiler
from raylrl.learner.logprobs import FastPathObstacles, LogProbModel
from raylrl.learner.packing import Pack
from raylrl.learner.sequence_parallel import SequenceParallel
from raylrl.learner.tiling import tile_feed_forwards, tile_tokens
from raylrl.learner.zero import ZeroModel
from raylrl.models.quantization import quantize_in_place
from raylrl.models.weights import load_model, set_trainable_parameters, without_vision_and_audio

ADAPTER_NAME = "default"  # This is what PEFT calls a model's only LoRA adapter.


class Prediction(NamedTuple):
    """The result of a forward pass. Every tensor is [trained]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None
    """None unless the model has a value head."""


class PolicyModel(ZeroModel):
    """A policy and its optimizer.

    Given a `value_lr_factor`, the model has a value head, whose learning rate is that multiple of the policy's. The
    value head is trained and checkpointed, but it is neither sent to the engines nor exported.
    """

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        stop_ids: list[int],
        device: torch.device,
        value_lr_factor: float | None = None,
    ) -> None:
        # The base class's constructor calls `_build_module` and `_parameter_groups`, which need these two.
        self._stop_ids = stop_ids  # The log-probs ban these tokens wherever the sampler's `min_tokens` banned them.
        self._value_lr_factor = value_lr_factor
        super().__init__(folder, settings, device)
        # The fast attention kernel is for CUDA, and FlashAttention does not take fp32.
        if device.type == "cuda" and self.dtype != torch.float32:
            self.module.try_fast_kernels(device, self.dtype)
            # torch.compile picks among kernels by timing them, so two runs of compiled code may round differently.
            if settings.learner.compile and not torch.are_deterministic_algorithms_enabled():
                self.module.try_compiled_head(device, self.dtype)
                self.compile_layers()

    def compile_layers(self, compiler: Compiler | None = None) -> None:
        """Compiles the model's layers, or only their norms, if the settings allow it and a trial proves it right."""
        learner = self._settings.learner
        if learner.offload_activations:
            # A compiled layer saves its activations even in a pass that needs no gradients. Each such pass would then
            # copy them to the host for nothing.
            return
        # A compiled layer keeps its weights for the backward pass. But ZeRO-3 has to free the gathered weights, and a
        # 4-bit model has to free the dequantised ones. In those cases, and with tiled MLPs, only norms are compiled.
        compiles_whole_layers = self.zero_stage < 3 and self._settings.quantization != "int4" and not learner.tiled_mlp
        self.module.try_compiled_layers(self.predict, whole_layers=compiles_whole_layers, compiler=compiler)

    def _load_pretrained(self, folder: Path, dtype: torch.dtype) -> Any:
        """Returns the language model in `folder`, without any encoders that it has for pictures or sound."""
        return without_vision_and_audio(load_model(folder, dtype))

    def _choose_trained(self, model: Any) -> None:
        set_trainable_parameters(model, self._settings)  # This also adds any LoRA adapter.
        if self._settings.quantization == "int4":
            quantize_in_place(model, self.device)

    def _build_module(self, model: Any) -> nn.Module:
        for layer in _lora_layers(model):  # Each layer gets a dropout that is off until `adapter_dropout` turns it on.
            layer.lora_dropout[ADAPTER_NAME] = nn.Dropout(0.0)
        # This finds whether the model can have its sequences packed, and its logits computed a chunk at a time.
        obstacles = FastPathObstacles.of(model, self._settings.max_model_len)
        module = LogProbModel(model, self._stop_ids, obstacles, has_values=self._value_lr_factor is not None)

        learner = self._settings.learner
        if learner.sequence_parallel > 1:
            module.use_sequence_parallel(SequenceParallel(learner.sequence_parallel))
        if learner.tiled_mlp:  # Each feed-forward block then runs on one *tile*, a run of tokens, at a time.
            block_names = module.architecture.feed_forward_modules
            tile_feed_forwards(model, block_names, tile_tokens(learner.micro_batch_tokens))
            for name in block_names:
                # ZeRO-3 gathers the weights of a "leaf" module once for each call, however many tiles a rank has.
                set_z3_leaf_module(model.get_submodule(name), True)
        return module

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups = super()._parameter_groups()
        value_head = self.module.value_head
        if value_head is not None:
            groups.append({"params": list(value_head.parameters()), "lr_factor": self._value_lr_factor})
        return groups

    def _optimized_tensors(self) -> dict[str, Any]:
        tensors = super()._optimized_tensors()
        value_head = self.module.value_head
        if value_head is not None:
            tensors.update(value_head.named_parameters(prefix="value_head"))
        return tensors

    def predict(self, pack: Pack) -> Prediction:
        """Runs the model on a pack."""
        logprobs, entropies, values = self.forward(pack)
        return Prediction(logprobs, entropies, values)

    @contextmanager
    def adapter_dropout(self, probability: float) -> Iterator[None]:
        """Turns on LoRA's dropout within this context.

        It is only for supervised steps. In RL, dropout would make the learner's log-probs differ from the sampler's.
        """
        dropouts = [layer.lora_dropout[ADAPTER_NAME] for layer in _lora_layers(self.module)]
        for dropout in dropouts:
            dropout.p = probability
        try:
            yield
        finally:
            for dropout in dropouts:
                dropout.p = 0.0

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Within this context, the model has the KL penalty's reference weights, from `store_reference_weights`.

        Swapping the weights in and out needs neither a second model nor a second DeepSpeed engine.
        """
        self._swap_with_reference()
        try:
            yield
        finally:
            self._swap_with_reference()

    def _swap_with_reference(self) -> None:
        self._release_gathered()  # Otherwise ZeRO-3 would go on using its gathered copies of the outgoing weights.
        for model_shard, stored_shard in zip(self._shards(), self._reference, strict=True):
            outgoing = model_shard.clone()
            model_shard.copy_(stored_shard, non_blocking=True)
            stored_shard.copy_(outgoing, non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # ZeRO-3 gathers on a stream of its own, which would not wait for the copies.


def _lora_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_dropout")]
