"""Converts a model's files: from FP8 or MXFP4 to bf16, and from full weights to the 4 bits that vLLM reads."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import Mxfp4Config

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.models.files import copy_side_files, load_tokenizer
from raylrl.models.quantization import VLLM_SCHEME, quantizable, quantize
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import empty_model, load_model

FP8_SCALE = re.compile(r"_scale_inv$|(weight|input|activation|\.[kv])_scale$")


def _save_from_fp8(model: ModelSettings, base: Path, destination: Path) -> None:
    """transformers infers a block's size from the number of scales, which is wrong wherever the last block is short."""
    block = json.loads((base / "config.json").read_text("utf-8"))["quantization_config"].get("weight_block_size")
    stored = dict(WeightFiles(base).updated([]))
    tensors = {name: it for name, it in stored.items() if not FP8_SCALE.search(name)}
    for name in [name for name, it in tensors.items() if it.element_size() == 1]:
        weight, scales = tensors[name], stored.get(f"{name}_scale_inv", stored.get(f"{name}_scale"))
        if scales is None or not weight.is_floating_point():
            raise UsageError(f"{model.path} stores {name} in a form that is not plain FP8. Name its bf16 release.")
        scales = scales.float()
        for dim, size in zip((-2, -1), block if scales.ndim > 1 and block else (), strict=False):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        tensors[name] = (weight.float() * scales).bfloat16()
    _save(model, base, tensors, destination, None)


def _save_from_mxfp4(model: ModelSettings, base: Path, destination: Path) -> None:
    whole = load_model(base, torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True))
    whole._weight_conversions = None  # Or saving would try to undo the dequantisation too.
    whole.save_pretrained(destination)
    load_tokenizer(model).save_pretrained(destination)
    copy_side_files(base, destination)


def save_int4(model: ModelSettings, whole: Path, destination: Path) -> None:
    files, chosen, tensors, ignored = WeightFiles(whole), set(quantizable(empty_model(whole))), {}, ["lm_head"]
    for name, tensor in files.updated([]):
        if files.loaded_as.get(name) not in chosen:
            tensors[name] = tensor
            ignored += [name.removesuffix(".weight")] if tensor.ndim == 2 else []
        elif tensor.ndim == 2:
            packed, scales = quantize(tensor)
            tensors |= {
                f"{name}_packed": packed.view(torch.int32),
                f"{name}_scale": scales,
                f"{name}_shape": torch.tensor(tensor.shape),
            }
        else:
            raise UsageError(
                f"{model.path} stores its experts fused, and vLLM reads no such tensor in 4 bits. "
                "Unset its quantization, or set its engine to transformers."
            )
    groups = {"group_0": {"targets": ["Linear"], "weights": VLLM_SCHEME}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    _save(model, whole, tensors, destination, scheme | {"ignore": ignored})


def _save(
    model: ModelSettings, source: Path, tensors: dict[str, Tensor], destination: Path, scheme: dict[str, Any] | None
) -> None:
    save_torch_state_dict(tensors, destination)
    config = json.loads((source / "config.json").read_text("utf-8"))
    config.pop("quantization_config", None)
    config |= {"quantization_config": scheme} if scheme else {}
    (destination / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    load_tokenizer(model).save_pretrained(destination)
    copy_side_files(source, destination)


DEQUANTIZERS = {"fp8": _save_from_fp8, "mxfp4": _save_from_mxfp4}
