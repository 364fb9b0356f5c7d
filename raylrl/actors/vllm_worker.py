"""Methods that vLLM mixes into each of its worker processes, through `worker_extension_cls`."""

from collections.abc import Iterable, Iterator
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from vllm.utils.nccl import unpinned_nccl_env

from raylrl.sync.channel import Channel
from raylrl.sync.layout import Checksums, WeightLayout
from raylrl.sync.tensors import checksum


class WeightReceiver:
    def raylrl_join(self: Any, address: list[Any], first_rank: int, size: int, timeout_s: float) -> None:
        if hasattr(self, "raylrl_channel"):
            self.raylrl_channel.close()
        # For batch invariance, vLLM pins NCCL's settings. A group hangs if its members' differ, as the learner's would.
        with unpinned_nccl_env():
            self.raylrl_channel = Channel(address, first_rank + self.rank, size, self.device, timeout_s)

    def raylrl_receive(self: Any, dtype: str, buckets: list[Any], tied_names: dict[str, str]) -> None:
        tensors = self.raylrl_channel.receive(WeightLayout(dtype, buckets))
        self.reload_weights(weights_iterator=_under_every_name(tensors, tied_names))

    def raylrl_load(self: Any, file: str, order: list[str], tied_names: dict[str, str]) -> None:
        tensors = load_file(file)
        in_order = ((name, tensors.pop(name)) for name in order)
        self.reload_weights(weights_iterator=_under_every_name(in_order, tied_names))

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


def _under_every_name(tensors: Iterable[tuple[str, Tensor]], tied: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    """vLLM may hold its own copy of a tied head, which would otherwise stay stale without a word."""
    for name, tensor in tensors:
        yield name, tensor
        yield from ((alias, tensor) for alias, original in tied.items() if original == name)
