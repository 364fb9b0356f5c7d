"""Writes the trained model as a folder that plain transformers or peft loads."""

import json
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential
from torch import Tensor
from transformers import AutoConfig

from raylrl.config.models import ModelSettings
from raylrl.errors import RunError, UsageError
from raylrl.learner.zero import ZeroModel
from raylrl.models.chat import Chat
from raylrl.models.files import EXPORT_MARKER, base_and_adapter, cache_folder
from raylrl.models.weights import model_folder, save_merged
from raylrl.storage import Bucket, is_url

FORMAT = 1
# For five minutes, as the node that holds the model may be released soon after.
_patiently = retry(
    retry=retry_if_exception_type(UsageError), wait=wait_exponential(max=60), stop=stop_after_delay(300), reraise=True
)


def export(model: ZeroModel, name: str, settings: ModelSettings, destination: str | Path, **facts: object) -> None:
    """Every rank calls this, and rank 0 writes. `facts` go into the marker."""
    base = model_folder(settings)
    config = AutoConfig.from_pretrained(base)
    is_exact = model.lora_config or torch.float32 in (model.dtype, config.dtype)
    config.dtype = torch.float32 if is_exact else model.dtype
    weights = whole_weights(model, config.dtype)
    if dist.get_rank():
        return

    with written_whole(destination, **facts) as folder:
        if not model.lora_config:
            save_torch_state_dict(weights, folder)
            config.save_pretrained(folder)
            if (base / "generation_config.json").exists():
                shutil.copyfile(base / "generation_config.json", folder / "generation_config.json")
        elif base_and_adapter(settings)[1] is None:
            is_local = Path(str(settings.path)).expanduser().is_dir()
            _save_adapter(model, weights, str(base if is_local else settings.path), folder)
        else:  # The base had an adapter merged in, so it exists in no place that our adapter could name.
            with tempfile.TemporaryDirectory() as adapter:
                _save_adapter(model, weights, str(base), Path(adapter))
                save_merged(base, Path(adapter), folder, torch.float32)  # bf16 would round most of RL away.
        Chat(name, settings).tokenizer.save_pretrained(folder)


def whole_weights(model: ZeroModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """Every rank calls this, and only rank 0 keeps them."""
    weights = {}
    for name in model.shapes:
        whole = model.master_weight(name)
        if dist.get_rank() == 0:
            weights[name] = whole.to("cpu", dtype, copy=True)
    return weights


@contextmanager
def written_whole(destination: str | Path, **facts: object) -> Iterator[Path]:
    """A folder to write in, which then appears as `destination`, whole or not at all."""
    if is_url(destination):
        partial = Path(tempfile.mkdtemp(dir=cache_folder("exports")))
    else:
        partial = Path(destination).with_name(f".{Path(destination).name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
    yield partial
    (partial / EXPORT_MARKER).write_text(json.dumps({"format": FORMAT, **facts}) + "\n")
    if not is_url(destination):
        partial.rename(destination)
        return
    try:
        bucket = Bucket(str(destination))
        # A bucket cannot rename. The config goes last, as nothing loads without it.
        for file in sorted(partial.iterdir(), key=lambda it: it.name in ("config.json", "adapter_config.json")):
            _patiently(bucket.upload)(file.name, file)
    except UsageError as error:
        raise RunError(f"{error} The model is in {partial}, on {socket.gethostname()}.") from None
    shutil.rmtree(partial)


def _save_adapter(model: ZeroModel, weights: dict[str, Tensor], base: str, folder: Path) -> None:
    assert model.lora_config is not None
    model.lora_config.base_model_name_or_path = base
    model.lora_config.save_pretrained(folder)
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
