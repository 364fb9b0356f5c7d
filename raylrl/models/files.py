"""Finds a model's files, and reads what they say about the model.

A model's `path` is a local folder, the id of a Hugging Face hub repository, or a bucket's URL. Each node downloads a
remote model once. The path holds either a whole model, with a config.json, or a peft adapter, with an
adapter_config.json that names its *base* model. `revisions` maps a hub id to the commit or branch to use.

With `download_weights=False`, a function downloads and requires only the small files, such as the config and tokenizer.
"""

import hashlib
import json
import os
import shutil
import socket
import stat
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError, did_you_mean, first_line
from raylrl.filesystem import Store, is_url
from raylrl.imports import gc_paused_for_imports
from raylrl.liveness import file_lock
from raylrl.records import derive_seed, digest

CONFIG_FILES = ("config.json", "adapter_config.json")
CONFIG_AND_TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
SAFETENSORS_FILES = ["*.safetensors"]
PICKLED_WEIGHT_FILES = ["pytorch_model*.bin", "adapter_model.bin"]
UNSHARDED_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
UNWANTED_FILES = ["*/*", "consolidated*"]  # These are copies of the weights for other libraries.
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
EXPORT_METADATA_FILE = "raylrl.json"  # raylrl adds this file to every model that it has trained.

SAMPLES_PER_FILE = 64
BYTES_PER_SAMPLE = 2**12


def cache_folder(name: str) -> Path:
    """Returns the folder with this name in raylrl's cache on this node, and creates it if it is missing."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = os.environ.get("RAYLRL_CACHE") or user_cache / "raylrl"
    folder = Path(root).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def private_cache_folder(name: str) -> Path:
    """Returns a folder of the cache that only this user can read or write. It is for data rows and for pickles."""
    folder = cache_folder(name)
    if folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        folder.chmod(stat.S_IRWXU)
    return folder


# Finding and downloading


def fetch_model_folder(path: str, revisions: Mapping[str, str], *, download_weights: bool = True) -> Path:
    """Returns the local folder of the model at `path`. A hub model needs no network once its files are cached."""
    folder = _download_from_bucket(path, download_weights) if is_url(path) else Path(path).expanduser()
    if folder.is_dir():
        if not _is_complete(folder, download_weights):
            required_files = "config.json or weights" if download_weights else "config.json"
            raise UsageError(f"{path} is not a model's folder: it lacks {required_files}.")
        return folder.resolve()
    if path.startswith((".", "/", "~")):
        raise UsageError(f"{path}: no such model folder on {socket.gethostname()}.")

    # `path` must be a hub id. The lock lets only one of the node's processes download it.
    revision = revisions.get(path)
    hash_of_path = derive_seed(path)  # Unlike Python's `hash`, this is the same in every process.
    with file_lock(cache_folder("locks") / f"{hash_of_path}.lock"):
        cached_folder = _find_in_hub_cache(path, revision, download_weights)
        if cached_folder:
            return cached_folder
        return _download_from_hub(path, revision, download_weights)


def fetch_base_and_adapter(model: ModelSettings, *, download_weights: bool = True) -> tuple[Path, Path | None]:
    """Returns the local folders of the base model and of any adapter to merge into it, downloading them if need be.

    The adapter is `model.adapter`, or else `model.path` if that path holds an adapter.
    """
    assert model.path is not None
    folder = fetch_model_folder(model.path, model.revisions, download_weights=download_weights)
    if (folder / "config.json").exists():
        adapter = (
            fetch_model_folder(model.adapter, model.revisions, download_weights=download_weights)
            if model.adapter
            else None
        )
        return folder, adapter

    base_path, revisions = _base_named_by(folder, model)
    if model.adapter:
        raise UsageError(f"{model.path} is itself an adapter, so {model.adapter} cannot go on top of it.")
    try:
        return fetch_model_folder(base_path, revisions, download_weights=download_weights), folder
    except UsageError as error:
        raise type(error)(
            f"{model.path} is an adapter, and its base model does not load. {error} "
            "If that has moved, give it as the model's path, and this folder as its adapter."
        ) from error


def base_location(model: ModelSettings) -> str:
    """Returns the folder, URL or hub id of the base model, as the settings or the adapter's config name it."""
    folder = fetch_model_folder(str(model.path), model.revisions, download_weights=False)
    if (folder / "config.json").exists():
        return str(model.path)
    base_path, _ = _base_named_by(folder, model)
    return base_path


def hub_commits(model: ModelSettings) -> dict[str, str]:
    """Returns the commit that this node uses for each of the model's hub repositories, by the repository's id."""
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    if not adapter:
        folder_by_path = {str(model.path): base}
    elif model.adapter:
        folder_by_path = {str(model.path): base, model.adapter: adapter}
    else:
        base_path, _ = _base_named_by(adapter, model)
        folder_by_path = {str(model.path): adapter, base_path: base}

    commits = {}
    for path, folder in folder_by_path.items():
        is_hub_id = not is_url(path) and not Path(path).expanduser().is_dir()
        if is_hub_id:
            commits[path] = folder.name  # The hub's cache names a folder by its commit.
    return commits


def _base_named_by(adapter: Path, model: ModelSettings) -> tuple[str, dict[str, str]]:
    """Returns the path of the base model that an adapter's config names, and the revisions to download.

    A revision in `model.revisions` overrides the revision in the adapter's config.
    """
    config = _read_json(adapter / "adapter_config.json")
    base_path = config["base_model_name_or_path"]
    adapter_revisions = {base_path: config["revision"]} if config.get("revision") else {}
    return base_path, adapter_revisions | model.revisions


def _download_from_bucket(url: str, download_weights: bool) -> Path:
    """Returns a local copy of a bucket's folder. If any file in the bucket changes, a new copy is made."""
    bucket = Store(url)
    size_and_time_by_name = {}
    for name, entry in bucket.list_entries().items():
        if entry.is_file:
            size_and_time_by_name[name] = (entry.size, entry.mtime_ns)
    folder = cache_folder(f"buckets/{digest([url, size_and_time_by_name])}")
    with file_lock(folder.with_suffix(".lock")):
        for name in size_and_time_by_name:
            is_wanted = download_weights or any(fnmatch(name, pattern) for pattern in CONFIG_AND_TOKENIZER_FILES)
            if is_wanted and not (folder / name).exists():
                bucket.download(name, folder / name)
    return folder


def _find_in_hub_cache(repo: str, revision: str | None, download_weights: bool) -> Path | None:
    """Returns the repository's folder in the hub's local cache, or None unless that has all the files that we need."""
    from huggingface_hub import try_to_load_from_cache

    for config_name in CONFIG_FILES:
        try:
            config_file = try_to_load_from_cache(repo, config_name, revision=revision)
        except ValueError:  # `repo` is not a valid id.
            return None
        if not isinstance(config_file, str):  # The file is not cached, or is known not to exist.
            continue
        folder = Path(config_file).parent
        has_tokenizer = any((folder / name).exists() for name in TOKENIZER_FILES)
        is_adapter = (folder / "adapter_config.json").exists()
        if (has_tokenizer or is_adapter) and _is_complete(folder, download_weights):
            return folder
    return None


def _download_from_hub(repo: str, revision: str | None, download_weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    # Each batch of files is downloaded only if the model is still incomplete. The small files come first, so that
    # complete weights mean a complete model.
    batches = [CONFIG_AND_TOKENIZER_FILES]
    if download_weights:
        batches += [SAFETENSORS_FILES, PICKLED_WEIGHT_FILES]
    try:
        repo_files = set(list_repo_files(repo, revision=revision))
        for config_name in sorted(repo_files.intersection(CONFIG_FILES)):
            # As in transformers, all files come from the config's commit, because a mirror of the hub may report a
            # newer commit than it holds.
            folder = Path(hf_hub_download(repo, config_name, revision=revision)).parent
            commit = folder.name
            for patterns in batches:
                snapshot_download(repo, revision=commit, allow_patterns=patterns, ignore_patterns=UNWANTED_FILES)
                if _is_complete(folder, download_weights):
                    return folder
    except Exception as error:  # The hub's client raises many unrelated types.
        raise UsageError(f"{repo} is no folder, nor a hub model that loads: {first_line(error)}") from None
    raise UsageError(f"The hub repository {repo} holds no model that transformers can load.")


def _is_complete(folder: Path, needs_weights: bool) -> bool:
    """Returns whether the folder has a config and, if `needs_weights` is set, all of its weights."""
    if not any((folder / name).exists() for name in CONFIG_FILES):
        return False
    return not needs_weights or has_weights(folder)


# Reading what the files say


def tokenizer_folder(base: Path, adapter: Path | None) -> Path:
    """Returns the folder whose tokenizer the model uses.

    An adapter that was saved with a tokenizer was trained with that tokenizer's template, EOS and added tokens.
    """
    if adapter and (adapter / "tokenizer_config.json").exists():
        return adapter
    return base


def load_tokenizer(model: ModelSettings, *, from_tokenizer_json_only: bool = False) -> Any:
    """Returns the model's tokenizer, with the `special_tokens` of its settings added.

    With `from_tokenizer_json_only`, the tokenizer is built from tokenizer.json alone, if that file exists. This saves
    the seconds in which AutoTokenizer imports torch.
    """
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    folder = tokenizer_folder(base, adapter)
    with gc_paused_for_imports():
        import transformers

        if from_tokenizer_json_only and (folder / "tokenizer.json").exists():
            tokenizer_class: Any = transformers.PreTrainedTokenizerFast
        else:
            tokenizer_class = transformers.AutoTokenizer
    try:
        tokenizer = tokenizer_class.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer of {model.path}: {first_line(error)}") from None

    processor_template_file = folder / "chat_template.json"  # Some vision models have a template only in this file.
    if not tokenizer.chat_template and processor_template_file.exists():
        tokenizer.chat_template = _read_json(processor_template_file)["chat_template"]

    known_keys = tokenizer.SPECIAL_TOKENS_ATTRIBUTES
    for key in model.special_tokens:
        if key not in known_keys:
            raise UsageError(f"special_tokens has no {key}. {did_you_mean(key, known_keys)}")
    tokenizer.add_special_tokens(dict(model.special_tokens))
    return tokenizer


def is_fine_tuned(model: ModelSettings) -> bool:
    """Returns whether the model has an adapter, or is one that raylrl has trained."""
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    return adapter is not None or (base / EXPORT_METADATA_FILE).exists()


def export_metadata(model: ModelSettings) -> dict[str, Any]:
    """Returns the contents of the model's raylrl.json, or an empty dictionary if raylrl has not trained the model.

    There, `start` holds the `path` and `adapter` that RL began with, and `split` says which rows training held out.
    """
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    metadata_file = (adapter or base) / EXPORT_METADATA_FILE
    return _read_json(metadata_file) if metadata_file.exists() else {}


def is_reward_model(model: ModelSettings) -> bool:
    """Returns whether the model is a sequence classifier with one output."""
    config_file = fetch_model_folder(str(model.path), model.revisions, download_weights=False) / "config.json"
    config = _read_json(config_file) if config_file.exists() else {}
    class_names = config.get("architectures") or []
    if not any(name.endswith("ForSequenceClassification") for name in class_names):
        return False
    labels = config.get("id2label")
    output_count = len(labels) if labels else config.get("num_labels")
    return output_count == 1


def stored_quantization(model: ModelSettings) -> str | None:
    """Returns the method by which the base model's files are quantised, or None if they are not."""
    base, _ = fetch_base_and_adapter(model, download_weights=False)
    quantization_config = _read_json(base / "config.json").get("quantization_config")
    if not quantization_config:
        return None
    # Older bitsandbytes configs name no method.
    return quantization_config.get("quant_method", "bitsandbytes")


def copy_generation_and_processor_configs(source: Path, destination: Path) -> None:
    """Copies the sampling defaults and any processor's settings, which neither a config nor a tokenizer saves."""
    for file in (*source.glob("generation_config.json"), *source.glob("*processor_config.json")):
        shutil.copyfile(file, destination / file.name)


def _read_json(file: Path) -> Any:
    return json.loads(file.read_text("utf-8"))


# The files of weights


def is_weight_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*SAFETENSORS_FILES, *PICKLED_WEIGHT_FILES))


def has_weights(folder: Path) -> bool:
    """Returns whether the folder has all the shards that an index lists, or has its weights in one file."""
    for index_file in folder.glob("*.index.json"):
        if all(shard.exists() for shard in _shards_listed_in(index_file)):
            return True
    return any((folder / name).exists() for name in UNSHARDED_WEIGHT_FILES)


def weight_files(folder: Path) -> list[Path]:
    """Returns the files of weights that transformers would load. A folder may also hold other copies of them."""
    for name in ("model.safetensors", "pytorch_model.bin"):  # This is transformers' order of preference.
        if (folder / name).exists():
            return [folder / name]
        index_file = folder / f"{name}.index.json"
        if index_file.exists():
            return _shards_listed_in(index_file)
    raise UsageError(f"{folder} holds no weights.")


def _shards_listed_in(index_file: Path) -> list[Path]:
    shard_by_tensor = _read_json(index_file)["weight_map"]
    return sorted({index_file.parent / shard_name for shard_name in shard_by_tensor.values()})


def digest_if_local_path(path: str | None) -> str | None:
    """Returns a file's SHA-256, or a digest of samples from a folder's weights, or None if `path` does not exist."""
    if not path:
        return None
    # `path` may be any text, such as a whole chat template. pathlib can raise on such text, but os.path cannot.
    local_path = Path(os.path.expanduser(path))  # noqa: PTH111
    if not os.path.exists(local_path):  # noqa: PTH110
        return None
    if local_path.is_file():
        return sha256_of_file(local_path)
    return sampled_weights_digest(local_path)


def sha256_of_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def sampled_weights_digest(folder: Path) -> str:
    """Returns a digest of small samples from the folder's files of weights."""
    sizes = {file.name: file.stat().st_size for file in folder.glob("*") if is_weight_file(file.name)}
    return sampled_digest(sizes, lambda name: (folder / name).open("rb"))


def sampled_digest(sizes: Mapping[str, int], open_file: Callable[[str], AbstractContextManager[BinaryIO]]) -> str:
    """Returns a SHA-256 of evenly spaced samples from the files that have these names and sizes.

    Stored checkpoints hold this digest, so it must stay as it is.
    """
    sha256 = hashlib.sha256()
    for name, size in sorted(sizes.items()):
        with open_file(name) as stream:
            for sample_number in range(1, SAMPLES_PER_FILE + 1):
                sample_end = size * sample_number // SAMPLES_PER_FILE
                stream.seek(max(sample_end - BYTES_PER_SAMPLE, 0))
                sha256.update(stream.read(BYTES_PER_SAMPLE))
    return sha256.hexdigest()
