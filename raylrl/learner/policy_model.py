"""A policy under DeepSpeed: its log-probs and values, and those of its KL reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from raylrl.config.models import ModelSettings
from raylrl.learner.compiling import Compiler
from raylrl.learner.logprobs import FastPaths, LogProbModel
from raylrl.learner.packing import Pack
from raylrl.learner.sequence_parallel import SequenceParallel
from raylrl.learner.tiling import tile, tile_tokens
from raylrl.learner.zero import ZeroModel
from raylrl.models.quantization import quantize_in_place
from raylrl.models.weights import choose_trained, load_model, without_towers


class Prediction(NamedTuple):
    """Every tensor is [trained]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None


class PolicyModel(ZeroModel):
    """With a `value_lr_factor`, it has a value head. That is trained, but is neither sent to engines nor exported."""

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        stop_ids: list[int],
        device: torch.device,
        value_lr_factor: float | None = None,
    ) -> None:
        self._stop_ids, self._value_lr_factor = stop_ids, value_lr_factor
        super().__init__(folder, settings, device)
        if device.type == "cuda" and self.dtype != torch.float32:
            self.module.try_kernel(device, self.dtype)
            # A compiler picks among kernels by timing them, so two runs may round differently.
            if settings.learner.compile and not torch.are_deterministic_algorithms_enabled():
                self.module.try_compiled_head(device, self.dtype)
                self.compile_layers()

    def compile_layers(self, compiler: Compiler | None = None) -> None:
        """A compiled layer keeps its weights for the backward pass, which ZeRO-3 must free and int4 must not unpack."""
        whole = self.stage < 3 and self._settings.quantization != "int4" and not self._settings.learner.tiled_mlp
        # Under offload, what a compiled layer keeps would go to the host even in a pass without gradients.
        if not self._settings.learner.offload_activations:
            self.module.try_compiled_layers(self.predict, whole=whole, compiler=compiler)

    def _pretrained(self, folder: Path, dtype: torch.dtype) -> Any:
        return without_towers(load_model(folder, dtype))

    def _choose_trained(self, model: Any) -> None:
        choose_trained(model, self._settings)
        if self._settings.quantization == "int4":
            quantize_in_place(model, self.device)

    def _wrapped(self, model: Any) -> nn.Module:
        for layer in [it for it in model.modules() if hasattr(it, "lora_dropout")]:
            layer.lora_dropout["default"] = nn.Dropout(0.0)
        paths = FastPaths.of(model, self._settings.max_model_len)
        module = LogProbModel(model, self._stop_ids, paths, has_values=self._value_lr_factor is not None)
        if (learner := self._settings.learner).sequence_parallel > 1:
            module.split_over(SequenceParallel(learner.sequence_parallel))
        if learner.tiled_mlp:
            tile(model, blocks := module.architecture.feed_forwards, tile_tokens(learner.micro_batch_tokens))
            for block in map(model.get_submodule, blocks):
                set_z3_leaf_module(block, True)  # ZeRO-3 then gathers it once, however many tiles each rank has.
        return module

    def _parameter_groups(self) -> list[dict[str, Any]]:
        head, groups = self.module.value_head, super()._parameter_groups()
        return [*groups, {"params": list(head.parameters()), "lr_factor": self._value_lr_factor}] if head else groups

    def _optimized(self) -> dict[str, Any]:
        head = self.module.value_head
        return super()._optimized() | (dict(head.named_parameters("value_head")) if head else {})

    def predict(self, tree: Pack) -> Prediction:
        return Prediction(*self.forward(tree))

    @contextmanager
    def adapter_dropout(self, probability: float) -> Iterator[None]:
        """Only for supervised steps. In RL, dropout would make the learner's log-probs differ from the sampler's."""
        layers = [it.lora_dropout["default"] for it in self.module.modules() if hasattr(it, "lora_dropout")]
        for layer in layers:
            layer.p = probability
        try:
            yield
        finally:
            for layer in layers:
                layer.p = 0.0

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Within this, the model is the reference. Swapping weights needs no second model and no second engine."""
        self._swap_with_reference()
        try:
            yield
        finally:
            self._swap_with_reference()

    def _swap_with_reference(self) -> None:
        self._release_gathered()  # Those copies would keep the other weights alive.
        for shard, kept in zip(self._shards(), self._reference, strict=True):
            present = shard.clone()
            shard.copy_(kept, non_blocking=True)
            kept.copy_(present, non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # ZeRO-3 gathers on a stream of its own, which would not wait for the copies.
