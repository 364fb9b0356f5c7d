"""Writes the trained model as a folder that plain transformers or peft loads."""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from raylrl.config.models import ModelSettings
from raylrl.learner.zero import ZeroModel
from raylrl.models.chat import Chat
from raylrl.models.files import base_and_adapter
from raylrl.models.weights import model_folder, save_merged


def export(model: ZeroModel, name: str, settings: ModelSettings, destination: Path) -> None:
    """Every rank calls this, and rank 0 writes. `destination` appears whole or not at all."""
    base = model_folder(settings)
    config = AutoConfig.from_pretrained(base)
    is_exact = model.lora_config or torch.float32 in (model.dtype, config.dtype)
    config.dtype = torch.float32 if is_exact else model.dtype
    weights = {}
    for tensor_name in model.shapes:
        whole = model.master_weight(tensor_name)
        if dist.get_rank() == 0:
            weights[tensor_name] = whole.to("cpu", config.dtype, copy=True)
    if dist.get_rank():
        return

    partial = destination.with_name(f".{destination.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    if not model.lora_config:
        save_torch_state_dict(weights, partial)
        config.save_pretrained(partial)
        if (base / "generation_config.json").exists():
            shutil.copyfile(base / "generation_config.json", partial / "generation_config.json")
    elif base_and_adapter(settings)[1] is None:
        _save_adapter(
            model, weights, str(base if Path(str(settings.path)).expanduser().is_dir() else settings.path), partial
        )
    else:  # The base had an adapter merged in, so it exists in no place that our adapter could name.
        with tempfile.TemporaryDirectory() as adapter:
            _save_adapter(model, weights, str(base), Path(adapter))
            save_merged(base, Path(adapter), partial)
    Chat(name, settings).tokenizer.save_pretrained(partial)
    partial.rename(destination)


def _save_adapter(model: ZeroModel, weights: dict[str, Tensor], base: str, folder: Path) -> None:
    assert model.lora_config is not None
    model.lora_config.base_model_name_or_path = base
    model.lora_config.save_pretrained(folder)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
