"""Finds a model's files: a folder, or a hub repository or a bucket that each node downloads once."""

import hashlib
import json
import os
import shutil
import socket
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError, did_you_mean, first_line
from raylrl.filesystem import Store, is_url
from raylrl.imports import quick_imports
from raylrl.liveness import locked
from raylrl.records import derive_seed, digest

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
WEIGHT_FILES = (["*.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])
UNWANTED_FILES = ["*/*", "consolidated*"]  # Other runtimes' copies of the same weights.
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "adapter_config.json")  # An adapter needs none.
EXPORT_MARKER = "raylrl.json"
SAMPLED_BYTES, SAMPLES = 2**12, 64


def cache_folder(name: str) -> Path:
    root = os.environ.get("RAYLRL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raylrl"
    folder = Path(root).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def private_folder(name: str) -> Path:
    """A folder of the cache for rows and pickles, which only this user can read or write."""
    if (folder := cache_folder(name)).stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def fetch(path: str, revisions: Mapping[str, str], *, weights: bool = True) -> Path:
    """The local folder for a folder or hub id. It needs no network once the files are cached."""
    local = _from_bucket(path, weights) if is_url(path) else Path(path).expanduser()
    if local.is_dir():
        if not _is_complete(local, weights):
            raise UsageError(f"{path} is not a model's folder: it lacks config.json{' or weights' * weights}.")
        return local.resolve()
    if path.startswith((".", "/", "~")):
        raise UsageError(f"{path}: no such model folder on {socket.gethostname()}.")
    with locked(cache_folder("locks") / f"{derive_seed(path)}.lock"):
        return _cached(path, revisions.get(path), weights) or _download(path, revisions.get(path), weights)


def base_and_adapter(model: ModelSettings, *, weights: bool = True) -> tuple[Path, Path | None]:
    """The folders of the base model and of the adapter to merge into it. `path` may itself name an adapter."""
    assert model.path is not None
    folder = fetch(model.path, model.revisions, weights=weights)
    if not (folder / "config.json").exists():
        base, revisions = _base_of(folder, model)
        if model.adapter:
            raise UsageError(f"{model.path} is itself an adapter, so {model.adapter} cannot go on top of it.")
        try:
            return fetch(base, revisions, weights=weights), folder
        except UsageError as error:
            raise type(error)(
                f"{model.path} is an adapter, and its base model does not load. {error} "
                "If that has moved, give it as the model's path, and this folder as its adapter."
            ) from error
    return folder, fetch(model.adapter, model.revisions, weights=weights) if model.adapter else None


def _base_of(adapter: Path, model: ModelSettings) -> tuple[str, dict[str, str]]:
    """The base that an adapter names, and the revisions to fetch it by."""
    config = json.loads((adapter / "adapter_config.json").read_text("utf-8"))
    base = config["base_model_name_or_path"]
    return base, ({base: config["revision"]} if config.get("revision") else {}) | model.revisions


def base_location(model: ModelSettings) -> str:
    """The folder, URL or hub id of the base model."""
    folder = fetch(str(model.path), model.revisions, weights=False)
    return str(model.path) if (folder / "config.json").exists() else _base_of(folder, model)[0]


def hub_commits(model: ModelSettings) -> dict[str, str]:
    """The commit that each of its hub repositories stands at here. The hub's cache names a folder by its commit."""
    base, adapter = base_and_adapter(model, weights=False)
    if adapter and not model.adapter:
        folders = {str(model.path): adapter, _base_of(adapter, model)[0]: base}
    else:
        folders = {str(model.path): base} | ({model.adapter: adapter} if model.adapter and adapter else {})
    return {repo: it.name for repo, it in folders.items() if not (is_url(repo) or Path(repo).expanduser().is_dir())}


def load_tokenizer(model: ModelSettings, *, is_generic: bool = False) -> Any:
    """An adapter that was saved with a tokenizer was trained with it: its template, its end and any added token.

    A generic one is built from tokenizer.json alone. That spares the seconds in which AutoTokenizer imports torch.
    """
    base, adapter = base_and_adapter(model, weights=False)
    folder = adapter if adapter and (adapter / "tokenizer_config.json").exists() else base
    with quick_imports():
        import transformers

        is_generic &= (folder / "tokenizer.json").exists()
        kind = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer of {model.path}: {first_line(error)}") from None
    if not tokenizer.chat_template and (of_processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(of_processor.read_text("utf-8"))["chat_template"]
    if unknown := next((it for it in model.special_tokens if it not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES), None):
        raise UsageError(
            f"special_tokens has no {unknown}. {did_you_mean(unknown, tokenizer.SPECIAL_TOKENS_ATTRIBUTES)}"
        )
    tokenizer.add_special_tokens(dict(model.special_tokens))
    return tokenizer


def is_fine_tuned(model: ModelSettings) -> bool:
    """Whether it has an adapter, or is a model that raylrl has trained."""
    folder, adapter = base_and_adapter(model, weights=False)
    return adapter is not None or (folder / EXPORT_MARKER).exists()


def export_metadata(model: ModelSettings) -> dict[str, Any]:
    """Empty unless raylrl trained it. `start` is the `path` and `adapter` that RL began with, and `split` its run's."""
    folder, adapter = base_and_adapter(model, weights=False)
    marker = (adapter or folder) / EXPORT_MARKER
    return json.loads(marker.read_text("utf-8")) if marker.exists() else {}


def is_reward_model(model: ModelSettings) -> bool:
    """Whether it is a classifier with one output."""
    file = fetch(str(model.path), model.revisions, weights=False) / "config.json"
    config = json.loads(file.read_text("utf-8")) if file.exists() else {}
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])
    return is_classifier and (len(config.get("id2label") or []) or config.get("num_labels")) == 1


def fingerprint(path: str | None) -> str | None:
    """A file's SHA-256, or a digest of samples from a folder's weights. None for what is not on this disk."""
    if not path or not os.path.exists(local := Path(os.path.expanduser(path))):  # noqa: PTH110, PTH111 (any text)
        return None
    if local.is_file():
        with local.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    sizes = {file.name: file.stat().st_size for file in local.glob("*") if is_weight_file(file.name)}
    return sampled_digest(sizes, lambda name: (local / name).open("rb"))


def sampled_digest(sizes: Mapping[str, int], opened: Callable[[str], AbstractContextManager[BinaryIO]]) -> str:
    """Of the files with these names and sizes. Stored checkpoints hold this digest, so it must stay as it is."""
    found = hashlib.sha256()
    for name, size in sorted(sizes.items()):
        with opened(name) as stream:
            for number in range(1, SAMPLES + 1):
                stream.seek(max(size * number // SAMPLES - SAMPLED_BYTES, 0))
                found.update(stream.read(SAMPLED_BYTES))
    return found.hexdigest()


def is_weight_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for patterns in WEIGHT_FILES for pattern in patterns)


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers loads, in its order of preference. A folder may also hold other runtimes' copies."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return sorted({folder / it for it in json.loads(index.read_text("utf-8"))["weight_map"].values()})
    raise UsageError(f"{folder} holds no weights.")


def copy_side_files(source: Path, destination: Path) -> None:
    """The sampling defaults and any processor's settings, which neither a config nor a tokenizer saves."""
    for file in (*source.glob("generation_config.json"), *source.glob("*processor_config.json")):
        shutil.copyfile(file, destination / file.name)


def stored_quantization(model: ModelSettings) -> str | None:
    """The method by which its files are quantised, if they are."""
    config = json.loads((base_and_adapter(model, weights=False)[0] / "config.json").read_text("utf-8"))
    scheme = config.get("quantization_config")
    return scheme.get("quant_method", "bitsandbytes") if scheme else None


def _is_complete(folder: Path, weights: bool) -> bool:
    if not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        return False
    return not weights or has_weights(folder)


def has_weights(folder: Path) -> bool:
    for index in folder.glob("*.index.json"):
        if all((folder / shard).exists() for shard in json.loads(index.read_text())["weight_map"].values()):
            return True
    whole = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
    return any((folder / name).exists() for name in whole)


def _from_bucket(url: str, weights: bool) -> Path:
    bucket = Store(url)
    files = {name: (it.size, it.mtime_ns) for name, it in bucket.listing().items() if it.is_file}
    folder = cache_folder(f"buckets/{digest([url, files])}")
    with locked(folder.with_suffix(".lock")):
        for name in files:
            is_wanted = weights or any(fnmatch(name, pattern) for pattern in DESCRIPTION_FILES)
            if is_wanted and not (folder / name).exists():
                bucket.download(name, folder / name)
    return folder


def _cached(repo: str, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [
            try_to_load_from_cache(repo, name, revision=revision) for name in ("config.json", "adapter_config.json")
        ]
    except ValueError:
        return None
    for folder in (Path(file).parent for file in found if isinstance(file, str)):
        has_tokenizer = any((folder / name).exists() for name in TOKENIZER_FILES)
        if has_tokenizer and _is_complete(folder, weights):
            return folder
    return None


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    try:
        for config in sorted({"config.json", "adapter_config.json"} & set(list_repo_files(repo, revision=revision))):
            # As in transformers, all files come from the config's commit. A mirror may name a newer one than it holds.
            folder = Path(hf_hub_download(repo, config, revision=revision)).parent
            # The small files come first, so that complete weights mean a complete model.
            for patterns in [DESCRIPTION_FILES, *(WEIGHT_FILES if weights else ())]:
                snapshot_download(repo, revision=folder.name, allow_patterns=patterns, ignore_patterns=UNWANTED_FILES)
                if _is_complete(folder, weights):
                    return folder
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(f"{repo} is no folder, nor a hub model that loads: {first_line(error)}") from None
    raise UsageError(f"The hub repository {repo} holds no model that transformers can load.")
