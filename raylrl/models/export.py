"""Writes trained weights as an *export*: a folder, on disk or in a bucket, that plain transformers or peft loads.

Beside the usual files, an export has a metadata file, raylrl.json. That file records how the model was prompted in
training, and its *start*, which is the model that its training began with.

A model's *merged folder* has its full weights before this training, with any starting adapter or new tokens merged in.
"""

import json
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from raylrl.config.models import ModelSettings
from raylrl.errors import RunError, StorageError, first_line
from raylrl.filesystem import Store, is_url, retry_storage
from raylrl.models.chat import Chat
from raylrl.models.digests import START_DIGESTS_KEY, START_REVISIONS_KEY, model_digests
from raylrl.models.files import (
    EXPORT_METADATA_FILE,
    cache_folder,
    copy_generation_and_processor_configs,
    fetch_base_and_adapter,
)
from raylrl.models.merge import merged_model_folder, needs_merge, save_merged
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import meta_device_model, set_trainable_parameters, stored_dtype

METADATA_FORMAT_VERSION = 1
# Files with a higher number are uploaded later. Any other file counts as 0, and so comes first.
UPLOAD_ORDER = {"config.json": 1, "adapter_config.json": 1, EXPORT_METADATA_FILE: 2}


def export_dtype(settings: ModelSettings, computed_in: torch.dtype) -> torch.dtype:
    """Returns the dtype to export in: fp32 for an adapter or a model stored in fp32, and else `computed_in`."""
    stored_in = stored_dtype(merged_model_folder(settings))
    if settings.lora.rank or stored_in == torch.float32:
        return torch.float32
    return computed_in


def write_export(
    weights: dict[str, Tensor], name: str, settings: ModelSettings, destination: str | Path, **metadata: Any
) -> None:
    """Writes the export of the model called `name`. `metadata` go into its raylrl.json.

    `weights` are the trained tensors, in the dtype that `export_dtype` gives. To save memory, this
    function may empty `weights`.
    """
    base = merged_model_folder(settings)
    system_prompt = str(metadata.get("system_prompt") or "")
    tokenizer = Chat(name, settings).tokenizer_with_default_system_prompt(system_prompt)

    metadata["is_raw"] = settings.chat_template == "none"  # A raw model is prompted with plain text.
    metadata["chat_template_kwargs"] = settings.chat_template_kwargs
    # The caller may give the start's `path` and `adapter` as metadata["start"]. Otherwise they are those of `settings`.
    # Digests that the caller gives override those computed here.
    start_settings = settings.model_copy(update=metadata.get("start"))
    metadata[START_DIGESTS_KEY] = model_digests(start_settings) | metadata.get(START_DIGESTS_KEY, {})
    metadata[START_REVISIONS_KEY] = settings.revisions

    with atomic_export_folder(destination, **metadata) as folder:
        if not settings.lora.rank:
            _save_all_weights(weights, base, folder)
        elif not needs_merge(settings):
            _save_adapter(settings, weights, _portable_base_name(settings), folder)
        else:
            # The base had an adapter or new tokens merged in, so no published or saved model is that base.
            # The new adapter is therefore merged in too, and in fp32, as bf16 would round most of RL's update away.
            with tempfile.TemporaryDirectory() as adapter_folder:
                _save_adapter(settings, weights, str(base), Path(adapter_folder))
                save_merged(base, Path(adapter_folder), tokenizer, folder, dtype="float32")
        tokenizer.save_pretrained(folder)


def _save_all_weights(weights: dict[str, Tensor], base: Path, folder: Path) -> None:
    """Saves the model in `base`, with the trained `weights` in place of its own. This empties `weights`."""
    dtype = next(iter(weights.values())).dtype
    config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    config.dtype = dtype
    config.get_text_config().dtype = dtype

    # In a mixture of experts, each expert's weight is a view of one fused tensor. A file cannot hold views, so every
    # tensor is copied. Popping a tensor from `weights` frees it once it has been copied.
    popped_weights = ((name, weights.pop(name)) for name in list(weights))
    stored_tensors = WeightFiles(base).stored_tensors_updated_with(popped_weights)
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in stored_tensors}
    save_torch_state_dict(copies, folder)
    config.save_pretrained(folder)
    copy_generation_and_processor_configs(base, folder)


def _portable_base_name(settings: ModelSettings) -> str:
    """Returns how an exported adapter names its base: by its absolute folder, or else by its hub id or URL."""
    if Path(str(settings.path)).expanduser().is_dir():
        base_folder, _ = fetch_base_and_adapter(settings)
        return str(base_folder)
    return str(settings.path)


@contextmanager
def atomic_export_folder(destination: str | Path, **metadata: object) -> Iterator[Path]:
    """Yields a local folder to write an export in, and afterwards moves or uploads that folder to `destination`.

    `metadata` are added as raylrl.json. The export appears whole or not at all, and replaces any earlier export.
    """
    if is_url(destination):
        staging_folder = Path(tempfile.mkdtemp(dir=cache_folder("exports")))
    else:
        staging_folder = Path(destination).with_name(f".{Path(destination).name}.partial")
    try:
        shutil.rmtree(staging_folder, ignore_errors=True)
        staging_folder.mkdir(parents=True)
        yield staging_folder
        metadata_json = json.dumps({"format": METADATA_FORMAT_VERSION, **metadata})
        (staging_folder / EXPORT_METADATA_FILE).write_text(metadata_json + "\n")
        if not is_url(destination):
            _replace_folder(Path(destination), staging_folder)
            return
    except (OSError, SafetensorError) as error:
        shutil.rmtree(staging_folder, ignore_errors=True)
        raise StorageError(f"Cannot write {destination}: {first_line(error)}.") from None

    try:
        upload_with_retries = retry_storage(_upload)
        upload_with_retries(staging_folder, str(destination))
    except StorageError as error:
        raise RunError(f"{error} The model is in {staging_folder}, on {socket.gethostname()}.") from None
    shutil.rmtree(staging_folder)


def _replace_folder(destination: Path, new_folder: Path) -> None:
    """Renames `new_folder` to `destination`. Any folder that is there is moved aside first, and deleted last."""
    old_folder = destination.with_name(f".{destination.name}.earlier")
    shutil.rmtree(old_folder, ignore_errors=True)
    if destination.exists():
        destination.rename(old_folder)
    new_folder.rename(destination)
    shutil.rmtree(old_folder, ignore_errors=True)


def _upload(folder: Path, url: str) -> None:
    """Replaces the files at `url` with those in `folder`.

    A bucket cannot rename a folder. But nothing loads a model without its config, so an earlier export's config is
    removed first, and the new config is uploaded after the files that it describes.
    """
    bucket = Store(url)
    old_names = sorted(bucket.file_sizes(), key=_upload_position, reverse=True)
    bucket.remove(*old_names)
    for file in sorted(folder.iterdir(), key=lambda path: _upload_position(path.name)):
        retry_storage(bucket.upload)(file.name, file)


def _upload_position(file_name: str) -> int:
    return UPLOAD_ORDER.get(file_name, 0)


def _save_adapter(settings: ModelSettings, weights: dict[str, Tensor], base_name: str, folder: Path) -> None:
    """Saves `weights` as a peft adapter whose config names `base_name` as its base model."""
    model = meta_device_model(merged_model_folder(settings))
    peft_config = set_trainable_parameters(model, settings)  # This adds the LoRA layers, and returns their config.
    peft_config.base_model_name_or_path = base_name
    peft_config.revision = settings.revisions.get(base_name)
    weights = _add_text_model_names(model, peft_config, weights)
    peft_config.save_pretrained(folder)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _add_text_model_names(model: Any, peft_config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a vision model's adapter weights with a copy of each under its name in the text model alone.

    For some vision models, AutoModelForCausalLM loads only the text model, in which "model.language_model.layers.0"
    is called "model.layers.0". peft does not translate these names, so the adapter must hold both. This function also
    adds the text model's names to the targets in `peft_config`. For any other model, `weights` are returned unchanged.
    """
    text_model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model))
    if text_model_class is type(model):
        return weights
    with torch.device("meta"):
        text_model = text_model_class(model.config.get_text_config())
    vision_prefix = _decoder_prefix(model)
    text_prefix = _decoder_prefix(text_model)
    if vision_prefix == text_prefix:
        return weights

    def name_in_text_model(name: str) -> str:
        return name.replace(vision_prefix, text_prefix, 1)

    for setting in ("target_modules", "target_parameters"):
        targets = getattr(peft_config, setting)
        if targets:
            text_model_targets = {name_in_text_model(target) for target in targets}
            setattr(peft_config, setting, sorted(text_model_targets.union(targets)))
    copies = {name_in_text_model(name): tensor.clone() for name, tensor in weights.items()}
    return copies | weights


def _decoder_prefix(model: Any) -> str:
    """Returns the start of the names of all tensors in the model's decoder, such as "model.language_model."."""
    decoder = model.get_decoder()
    decoder_name = next(name for name, module in model.named_modules() if module is decoder)
    return f"{decoder_name}."
