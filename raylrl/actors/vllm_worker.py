"""Methods that vLLM mixes into each of its worker processes, through `worker_extension_cls`."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.utils.nccl import unpinned_nccl_env

from raylrl.models.gpu_allocator import limit_gpu_memory, temporary_expandable_segments
from raylrl.models.weight_files import WeightFiles
from raylrl.sync.channel import Channel
from raylrl.sync.ipc import IpcReceiver
from raylrl.sync.layout import Checksums, WeightLayout
from raylrl.sync.tensors import checksum


class WeightReceiver:
    def raylrl_limit_memory(self: Any, max_gb: float) -> None:
        limit_gpu_memory(self.device, max_gb)

    def raylrl_unapplied_adapters(self: Any, adapter_id: int) -> list[str]:
        """The adapter's modules that vLLM has no layer for. It would sample without those, and say nothing."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(manager.get_adapter(adapter_id).loras.keys() - manager.modules.keys())

    def raylrl_join(self: Any, address: list[Any], first_rank: int, size: int, timeout_s: float) -> None:
        if hasattr(self, "raylrl_channel"):
            self.raylrl_channel.close()
        # For batch invariance, vLLM pins NCCL's settings. A group hangs if its members' differ, as the learner's would.
        with unpinned_nccl_env():
            self.raylrl_channel = Channel(address, first_rank + self.rank, size, self.device, timeout_s)

    def raylrl_listen(self: Any) -> str:
        self.raylrl_channel = IpcReceiver(self.device)
        return str(self.raylrl_channel.address)

    def raylrl_receive(self: Any, dtype: str, buckets: list[Any]) -> None:
        _reload(self, self.raylrl_channel.receive(WeightLayout(dtype, buckets)))

    def raylrl_load(self: Any, file: str, order: list[str]) -> None:
        tensors = load_file(file)
        _reload(self, ((name, tensors.pop(name)) for name in order))

    def raylrl_checksums(self: Any) -> Checksums:
        """Checksums of this worker's shards, by the checkpoint's names. A fused tensor's goes under each part's.

        A tensor is left out if vLLM has moved it out of sight, as it does with linear layers on a CPU.
        """
        model, found = self.get_model(), Checksums()
        fused = getattr(model, "packed_modules_mapping", {})
        for name, tensor in model.named_parameters():
            if tensor.numel() and tensor.element_size() > 1 and tensor.dtype.is_floating_point:
                module = name.rpartition(".")[0].rpartition(".")[2]
                names = (name.replace(f".{module}.", f".{part}.") for part in fused.get(module, [module]))
                found |= dict.fromkeys(names, checksum(tensor))
        return found


def _reload(worker: Any, trained: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM reloads a whole model in the form of its files, so frozen tensors and buffers come from those."""
    with set_current_vllm_config(worker.vllm_config):  # vLLM may have made transformers' own class depend on it.
        files = _weight_files(worker.model_config.model)
    tensors, model = files.updated(trained, for_engine=True), worker.get_model()
    for module in model.modules():
        if hasattr(module, "_try_load_streamed_expert"):
            sinks = {_layer_of(name): it for name, it in model.named_parameters() if name.endswith(".sinks")}
            tensors = _by_expert(tensors, sinks)
        # On a CPU, vLLM packs experts for its kernel only when it makes that kernel, and would read new ones unpacked.
        if worker.device.type == "cpu" and hasattr(getattr(module, "quant_method", None), "moe_kernel"):
            module.quant_method.moe_kernel = None
    if not any(name.endswith("lm_head") for name, _ in model.named_modules()):  # It reads a tied head's embedding.
        tensors = (it for it in tensors if not it[0].endswith("lm_head.weight"))
    with temporary_expandable_segments() if worker.device.type == "cuda" else nullcontext():
        worker.reload_weights(weights_iterator=tensors)


def _by_expert(tensors: Iterable[tuple[str, Tensor]], sinks: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """For vLLM's gpt-oss, whose reload drops sinks and fused experts without an error. It does take single experts."""
    for name, tensor in tensors:
        block, is_of_experts, kind = name.partition(".experts.")
        if name.endswith(".sinks"):
            own = sinks[_layer_of(name)]
            own.data.copy_(tensor.split(len(own))[get_tensor_model_parallel_rank()])
        elif is_of_experts:
            yield from ((f"{block}.experts.{number}.{kind}", it) for number, it in enumerate(tensor))
        else:
            yield name, tensor


def _layer_of(name: str) -> str:
    return next(it for it in name.split(".") if it.isdecimal())


@cache
def _weight_files(folder: str) -> WeightFiles:
    return WeightFiles(Path(folder))
