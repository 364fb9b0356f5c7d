"""Writes trained weights as a folder that plain transformers or peft loads."""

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
from raylrl.models.digests import START_DIGESTS, START_REVISIONS, model_digests
from raylrl.models.files import EXPORT_MARKER, base_and_adapter, cache_folder, copy_side_files
from raylrl.models.merge import model_folder, needs_merge, save_merged
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import choose_trained, empty_model, stored_dtype

FORMAT = 1
UPLOAD_LAST = {"config.json": 1, "adapter_config.json": 1, EXPORT_MARKER: 2}


def export_dtype(settings: ModelSettings, computed_in: torch.dtype) -> torch.dtype:
    stored_in = stored_dtype(model_folder(settings))
    return torch.float32 if settings.lora.rank or torch.float32 in (computed_in, stored_in) else computed_in


def write_model(
    weights: dict[str, Tensor], name: str, settings: ModelSettings, destination: str | Path, **metadata: Any
) -> None:
    """`weights` are the trained tensors, in `export_dtype`, and are used up. `metadata` go into the marker."""
    base, chat = model_folder(settings), Chat(name, settings)
    tokenizer = chat.tokenizer_with_default(str(metadata.get("system_prompt") or ""))
    metadata |= {"is_raw": settings.chat_template == "none", "chat_template_kwargs": settings.chat_template_kwargs}
    start = settings.model_copy(update=metadata.get("start"))
    metadata[START_DIGESTS] = model_digests(start) | metadata.get(START_DIGESTS, {})
    metadata[START_REVISIONS] = settings.revisions
    with written_whole(destination, **metadata) as folder:
        if not settings.lora.rank:
            config = AutoConfig.from_pretrained(base, trust_remote_code=False)
            config.dtype = config.get_text_config().dtype = next(iter(weights.values())).dtype
            # An expert is a view of its layer's tensor, and a file holds no views. Popping frees each when copied.
            stored = WeightFiles(base).updated((name, weights.pop(name)) for name in list(weights))
            save_torch_state_dict(
                {name: it.clone(memory_format=torch.contiguous_format) for name, it in stored}, folder
            )
            config.save_pretrained(folder)
            copy_side_files(base, folder)
        elif not needs_merge(settings):
            is_local = Path(str(settings.path)).expanduser().is_dir()
            _save_adapter(settings, weights, str(base_and_adapter(settings)[0] if is_local else settings.path), folder)
        else:  # The base had an adapter or new tokens merged in, so it exists in no place that our adapter could name.
            with tempfile.TemporaryDirectory() as adapter:
                _save_adapter(settings, weights, str(base), Path(adapter))
                save_merged(base, Path(adapter), tokenizer, folder, "float32")  # bf16 would round most of RL away.
        tokenizer.save_pretrained(folder)


@contextmanager
def written_whole(destination: str | Path, **metadata: object) -> Iterator[Path]:
    """A folder to write in, which then appears as `destination`, whole or not at all, in place of an earlier one."""
    if is_url(destination):
        partial = Path(tempfile.mkdtemp(dir=cache_folder("exports")))
    else:
        partial = Path(destination).with_name(f".{Path(destination).name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        (partial / EXPORT_MARKER).write_text(json.dumps({"format": FORMAT, **metadata}) + "\n")
        if not is_url(destination):
            _replace(Path(destination), partial)
            return
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(f"Cannot write {destination}: {first_line(error)}.") from None
    try:
        retry_storage(_upload)(partial, str(destination))
    except StorageError as error:
        raise RunError(f"{error} The model is in {partial}, on {socket.gethostname()}.") from None
    shutil.rmtree(partial)


def _replace(destination: Path, folder: Path) -> None:
    earlier = destination.with_name(f".{destination.name}.earlier")
    shutil.rmtree(earlier, ignore_errors=True)
    if destination.exists():
        destination.rename(earlier)
    folder.rename(destination)
    shutil.rmtree(earlier, ignore_errors=True)


def _upload(folder: Path, url: str) -> None:
    """A bucket cannot rename. Nothing loads without a config, so an earlier one goes first, and ours comes last."""
    bucket = Store(url)
    bucket.remove(*sorted(bucket.sizes(), key=lambda name: -UPLOAD_LAST.get(name, 0)))
    for file in sorted(folder.iterdir(), key=lambda it: UPLOAD_LAST.get(it.name, 0)):
        retry_storage(bucket.upload)(file.name, file)


def _save_adapter(settings: ModelSettings, weights: dict[str, Tensor], base: str, folder: Path) -> None:
    model = empty_model(model_folder(settings))
    config = choose_trained(model, settings)
    config.base_model_name_or_path, config.revision = base, settings.revisions.get(base)
    if paths := _paths_of_the_decoder(model):
        weights = _under_both_paths(config, weights, *paths)
    config.save_pretrained(folder)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _paths_of_the_decoder(model: Any) -> tuple[str, str] | None:
    """Its path in a vision model, and in the text model that AutoModelForCausalLM makes of it. None if they agree."""
    if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model)) is type(model):
        return None
    with torch.device("meta"):
        text_model = MODEL_FOR_CAUSAL_LM_MAPPING[type(model.config)](model.config.get_text_config())
    own_path, text_path = _path_of_decoder(model), _path_of_decoder(text_model)
    return (own_path, text_path) if own_path != text_path else None


def _path_of_decoder(model: Any) -> str:
    return next(f"{name}." for name, module in model.named_modules() if module is model.get_decoder())


def _under_both_paths(config: Any, weights: dict[str, Tensor], own_path: str, text_path: str) -> dict[str, Tensor]:
    """peft renames nothing between the two classes, so each finds the adapter only under its own names."""
    for setting in ("target_modules", "target_parameters"):
        if targets := getattr(config, setting):
            setattr(config, setting, sorted({*targets, *(name.replace(own_path, text_path, 1) for name in targets)}))
    copies = {name.replace(own_path, text_path, 1): tensor.clone() for name, tensor in weights.items()}
    return copies | weights
