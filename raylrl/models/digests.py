"""Computes a digest of the contents of each part of a model: its weights, config, adapter, tokenizer and chat template.

Runs and exports store these digests. A model may then move to another folder, and cannot change unnoticed. Because the
digests are stored, the way in which they are computed must stay as it is.

An *export* is a model that raylrl has trained and saved. Its metadata file, raylrl.json, records the *start*: the model
that the export's training began with. A *base* is the model that a LoRA adapter is applied to.
"""

import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.filesystem import Store, is_url, write_atomically
from raylrl.models.files import (
    CONFIG_AND_TOKENIZER_FILES,
    EXPORT_METADATA_FILE,
    base_location,
    digest_if_local_path,
    export_metadata,
    fetch_base_and_adapter,
    has_weights,
    is_weight_file,
    private_cache_folder,
    sampled_digest,
    sampled_weights_digest,
    sha256_of_file,
    tokenizer_folder,
    weight_files,
)
from raylrl.records import digest

Digests = dict[str, str]
"""Each part's digest, by the part's name. A part that is not at hand, such as weights on the hub, is left out."""

# These are the names of the parts.
WEIGHTS_PART = "weights"
SAMPLED_WEIGHTS_PART = "sampled weights"  # This digest covers only small samples from the files of weights.
CONFIG_PART = "config"
ADAPTER_PART = "adapter"
TOKENIZER_PART = "tokenizer"
TEMPLATE_PART = "chat template"

# Under these keys, an export's metadata hold the start's digests and the revisions of its hub repositories.
START_DIGESTS_KEY = "start_digests"
START_REVISIONS_KEY = "start_revisions"

VOCABULARY_FILES = [
    "tokenizer.json",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "vocab.*",
    "added_tokens.json",
    "special_tokens_map.json",
]
TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*"]
ADAPTER_WEIGHT_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
# These keys say where a file was saved, and by which release. They change nothing that a model computes.
PROVENANCE_KEYS = ("transformers_version", "peft_version", "_name_or_path", "name_or_path", "base_model_name_or_path")
# In these lists of an adapter's config, the order changes what the adapter computes.
ORDERED_ADAPTER_KEYS = ("layer_replication", "trainable_token_indices", "alora_invocation_tokens")
REMEMBERED_BYTES = 2**26  # The digest of a file of this size or more is cached.
SHA256_IN_HEX = re.compile(r"[0-9a-f]{64}")


def model_digests(model: ModelSettings) -> Digests:
    """Returns the digests of the model's parts, without downloading any weights.

    If the settings give a chat template, that template is digested in place of the tokenizer's.
    """
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    digests = _base_digests(base, base_location(model))
    if adapter:
        adapter_weights = _matching_files(adapter, ADAPTER_WEIGHT_FILES)
        if adapter_weights:
            digests[ADAPTER_PART] = digest([_names_and_digests(adapter_weights), _adapter_config(adapter)])

    folder = tokenizer_folder(base, adapter)
    tokenizer_config = _json_without_provenance(folder / "tokenizer_config.json")
    template_in_config = tokenizer_config.pop("chat_template", None)
    stop_ids = _json_without_provenance(base / "generation_config.json").get("eos_token_id")
    vocabulary_files = _matching_files(folder, VOCABULARY_FILES)
    digests[TOKENIZER_PART] = digest([_names_and_digests(vocabulary_files), tokenizer_config, stop_ids])

    if model.chat_template:
        # If the setting names a file, the file's contents are digested. Otherwise the setting's own text is.
        sha256_of_template_file = digest_if_local_path(model.chat_template)
        digests[TEMPLATE_PART] = sha256_of_template_file or digest(model.chat_template)
    else:
        template_files = _matching_files(folder, TEMPLATE_FILES)
        digests[TEMPLATE_PART] = digest([_names_and_digests(template_files), template_in_config])
    return digests


def changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names of the parts that have a digest both `before` and `now`, and whose digests differ.

    A change in the sampled weights is reported as a change in the weights.
    """
    changed = []
    for part, old_digest in before.items():
        if part not in now or now[part] == old_digest:
            continue
        reported_part = WEIGHTS_PART if part == SAMPLED_WEIGHTS_PART else part
        if reported_part not in changed:
            changed.append(reported_part)
    return changed


def check_adapter_has_its_base(model: ModelSettings) -> None:
    """Raises UsageError if the model's adapter is an export that was trained over another base than the model has."""
    base, adapter = fetch_base_and_adapter(model, download_weights=False)
    if not adapter:
        return
    digests_in_training = export_metadata(model).get(START_DIGESTS_KEY)
    if not digests_in_training:
        return
    location = base_location(model)
    changed = changed_parts(digests_in_training, _base_digests(base, location))
    if changed:
        raise UsageError(
            f"The adapter {model.adapter or model.path} was trained over another base: the {' and the '.join(changed)} "
            f"of {location} differ from that one's. Give that base as the model's path, and this folder as its adapter."
            f' To try the adapter on another base, remove "{START_DIGESTS_KEY}" from its {EXPORT_METADATA_FILE}.'
        )


def training_start_settings(model: ModelSettings) -> dict[str, Any] | None:
    """Returns the settings (`path`, `adapter` and any `revisions`) of the model that an export's RL began with.

    That is the model that the user compares the export with, to see what training changed. Returns None if no start is
    recorded. Raises UsageError if the start has changed since, in anything but its chat template.
    """
    metadata = export_metadata(model)
    recorded_start = metadata.get("start")
    if not recorded_start:
        return None
    # The metadata may come with a downloaded model, so they are not trusted to set anything but these keys.
    start = {"path": recorded_start.get("path"), "adapter": recorded_start.get("adapter")}
    recorded_revisions = metadata.get(START_REVISIONS_KEY)
    if recorded_revisions:
        start["revisions"] = recorded_revisions | model.revisions

    recorded_digests = metadata.get(START_DIGESTS_KEY)
    if recorded_digests:
        current_digests = model_digests(model.model_copy(update=start))
        changed = [part for part in changed_parts(recorded_digests, current_digests) if part != TEMPLATE_PART]
        if changed:
            raise UsageError(
                f"{model.path} was trained from {start['path']}, whose {' and '.join(changed)} changed since. "
                "Restore that model, or give the path of the one to compare with."
            )
    return start


def folder_digest(folder: Path) -> str:
    """Returns one digest of all that transformers or peft reads in a model's folder, which must have its weights."""
    small_files = _matching_files(folder, CONFIG_AND_TOKENIZER_FILES + TEMPLATE_FILES)
    files = [file for file in small_files if file.name != EXPORT_METADATA_FILE]
    if (folder / "config.json").exists():
        files += weight_files(folder)
    files += _matching_files(folder, ADAPTER_WEIGHT_FILES)
    return digest(_names_and_digests(files))


def file_digest(file: Path) -> str:
    """Returns the file's SHA-256. A large file's SHA-256 is cached on disk until something writes to the file."""
    real_file = file.resolve()
    status = file.stat()
    if status.st_size < REMEMBERED_BYTES:
        return sha256_of_file(file)
    if real_file.parent.name == "blobs" and SHA256_IN_HEX.fullmatch(real_file.name):
        return real_file.name  # The hub's cache names a large file by its SHA-256.

    # A program can set a file's mtime back, but not its ctime.
    cache_key = digest([str(real_file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with suppress(OSError):  # The digest may not be cached yet.
        return (private_cache_folder("digests") / cache_key).read_text()
    sha256 = sha256_of_file(file)
    with suppress(OSError):
        write_atomically(private_cache_folder("digests") / cache_key, sha256.encode())
    return sha256


def _base_digests(base: Path, location: str) -> Digests:
    """Returns the digests of a base model's config and weights. `base` is the local copy of the model at `location`."""
    digests = {CONFIG_PART: digest(_json_without_provenance(base / "config.json"))}
    if is_url(location):
        # Only small pieces of a bucket's weights are read, so that the driver does not have to download them.
        bucket = Store(location)
        sizes = {name: entry.size for name, entry in bucket.list_entries().items() if is_weight_file(name)}
        digests[SAMPLED_WEIGHTS_PART] = sampled_digest(sizes, bucket.open_seekable)
    elif has_weights(base):
        digests[SAMPLED_WEIGHTS_PART] = sampled_weights_digest(base)
    if has_weights(base):
        digests[WEIGHTS_PART] = digest(_names_and_digests(weight_files(base)))
    return digests


def _names_and_digests(files: Iterable[Path]) -> list[tuple[str, str]]:
    """Returns the name and the SHA-256 of each distinct file, in the order of their paths."""
    sorted_files = sorted(set(files))
    names = [file.name for file in sorted_files]
    with ThreadPoolExecutor() as threads:
        return list(zip(names, threads.map(file_digest, sorted_files), strict=True))


def _adapter_config(folder: Path) -> dict[str, Any]:
    """Returns the adapter's config with its unordered lists sorted. peft writes those from sets, in any order."""
    config = _json_without_provenance(folder / "adapter_config.json")
    for key, value in config.items():
        if isinstance(value, list) and key not in ORDERED_ADAPTER_KEYS:
            config[key] = sorted(value, key=str)
    return config


def _matching_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        files += [path for path in folder.glob(pattern) if path.is_file()]
    return files


def _json_without_provenance(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file without its `PROVENANCE_KEYS`, or an empty one if there is no such file."""
    if not file.exists():
        return {}
    try:
        contents = json.loads(file.read_text("utf-8"))
        return {key: value for key, value in contents.items() if key not in PROVENANCE_KEYS}
    except (ValueError, AttributeError):
        raise UsageError(f"{file} does not hold a JSON object.") from None
