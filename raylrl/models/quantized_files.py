"""Converts a model's files from FP8 or MXFP4 to bf16, and from full weights to the 4 bits that vLLM reads.

Each conversion reads the folder `source`, and writes a whole model, with its tokenizer, to the folder `destination`.
`model` has the settings of the model whose files `source` holds.
"""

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
from raylrl.models.files import copy_generation_and_processor_configs, load_tokenizer
from raylrl.models.quantization import VLLM_SCHEME, quantizable_weight_names, quantize
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import load_model, meta_device_model

# This matches the names of the scales that an FP8 model stores for its weights, activations and key-value cache.
FP8_SCALE_NAME = re.compile(r"_scale_inv$|(weight|input|activation|\.[kv])_scale$")


def _save_from_fp8(model: ModelSettings, source: Path, destination: Path) -> None:
    """Multiplies each FP8 weight by its scales, and saves it in bf16.

    transformers can dequantise FP8 too, but it infers a block's size from the number of scales. That size is wrong
    wherever a weight's last block is shorter than the others.
    """
    block_shape = _read_config(source)["quantization_config"].get("weight_block_size")
    stored_tensors = dict(WeightFiles(source).stored_tensors())
    tensors = {}
    for name, tensor in stored_tensors.items():
        if FP8_SCALE_NAME.search(name):
            continue
        is_quantized = tensor.element_size() == 1
        if not is_quantized:
            tensors[name] = tensor
            continue
        # Checkpoints use one of two names. Despite "inv" in the first, the weight is multiplied by either.
        scales = stored_tensors.get(f"{name}_scale_inv", stored_tensors.get(f"{name}_scale"))
        if scales is None or not tensor.is_floating_point():
            raise UsageError(f"{model.path} stores {name} in a form that is not plain FP8. Name its bf16 release.")
        tensors[name] = _dequantize_fp8(tensor, scales, block_shape)
    _save_model(model, source, tensors, destination, quantization_config=None)


def _dequantize_fp8(weight: Tensor, scales: Tensor, block_shape: list[int] | None) -> Tensor:
    """Returns the weight in bf16. Given a `block_shape` of [rows, columns], each block has its own scale."""
    scales = scales.float()
    if block_shape and scales.ndim > 1:
        for dim, block_size in zip((-2, -1), block_shape, strict=False):
            scale_per_element = scales.repeat_interleave(block_size, dim)
            scales = scale_per_element.narrow(dim, 0, weight.shape[dim])  # The last block may be short.
    return (weight.float() * scales).bfloat16()


def _save_from_mxfp4(model: ModelSettings, source: Path, destination: Path) -> None:
    dequantized_model = load_model(source, torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True))
    # transformers records in this attribute how it converted the tensors on loading, and reverses that on saving. It
    # would try to reverse the dequantisation too.
    dequantized_model._weight_conversions = None
    dequantized_model.save_pretrained(destination)
    load_tokenizer(model).save_pretrained(destination)
    copy_generation_and_processor_configs(source, destination)


# The keys are values of a config's `quant_method`.
DEQUANTIZERS = {"fp8": _save_from_fp8, "mxfp4": _save_from_mxfp4}


def save_int4(model: ModelSettings, source: Path, destination: Path) -> None:
    """Saves the model with its quantizable weights in 4 bits, in the layout of the compressed-tensors library."""
    files = WeightFiles(source)
    names_to_quantize = set(quantizable_weight_names(meta_device_model(source)))
    tensors = {}
    unquantized_modules = ["lm_head"]
    for name, tensor in files.stored_tensors():
        # transformers may rename a tensor as it loads it.
        name_in_model = files.model_name_by_stored_name.get(name)
        if name_in_model not in names_to_quantize:
            tensors[name] = tensor
            if tensor.ndim == 2:  # It may be a linear layer, which vLLM expects in 4 bits unless it is listed.
                unquantized_modules.append(name.removesuffix(".weight"))
        elif tensor.ndim == 2:
            packed, scales = quantize(tensor)  # `packed` is uint8, with two weights in each byte.
            tensors[f"{name}_packed"] = packed.view(torch.int32)  # The format holds eight weights in each int32.
            tensors[f"{name}_scale"] = scales
            tensors[f"{name}_shape"] = torch.tensor(tensor.shape)
        else:
            raise UsageError(
                f"{model.path} stores its experts fused, and vLLM reads no such tensor in 4 bits. "
                "Unset its quantization, or set its engine to transformers."
            )
    quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": VLLM_SCHEME}},
        "ignore": unquantized_modules,
    }
    _save_model(model, source, tensors, destination, quantization_config)


def _save_model(
    model: ModelSettings,
    source: Path,
    tensors: dict[str, Tensor],
    destination: Path,
    quantization_config: dict[str, Any] | None,
) -> None:
    """Saves `tensors` with the source's other files, and with `quantization_config` in place of the source's own."""
    save_torch_state_dict(tensors, destination)
    config = _read_config(source)
    config.pop("quantization_config", None)
    if quantization_config:
        config["quantization_config"] = quantization_config
    (destination / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    load_tokenizer(model).save_pretrained(destination)
    copy_generation_and_processor_configs(source, destination)


def _read_config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_text("utf-8"))
