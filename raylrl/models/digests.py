"""Names a model's parts by what they hold, so that a model may move, and cannot change unnoticed."""

import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.filesystem import Store, is_url, write_whole
from raylrl.models.files import (
    DESCRIPTION_FILES,
    EXPORT_MARKER,
    base_and_adapter,
    base_location,
    export_metadata,
    fingerprint,
    has_weights,
    is_weight_file,
    private_folder,
    sampled_digest,
    weight_files,
)
from raylrl.records import digest

Digests = dict[str, str]
"""By the name of each part. A part that cannot be seen from here, such as weights that lie on the hub, is left out."""

WEIGHTS, SAMPLED_WEIGHTS, CONFIG = "weights", "sampled weights", "config"
ADAPTER, TOKENIZER, TEMPLATE = "adapter", "tokenizer", "chat template"
# In an export's marker, for the model that its training began with.
START_DIGESTS, START_REVISIONS = "start_digests", "start_revisions"
VOCABULARY_FILES = ["tokenizer.json", "*.model", "*.tiktoken", "merges.txt", "vocab.*", "added_tokens.json"]
VOCABULARY_FILES += ["special_tokens_map.json"]
TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*"]
# These say where a file was saved, and by which release. They change nothing that a model computes.
PROVENANCE = ("transformers_version", "peft_version", "_name_or_path", "name_or_path", "base_model_name_or_path")
REMEMBERED_BYTES = 2**26
HUB_BLOB = re.compile(r"[0-9a-f]{64}")


def model_digests(model: ModelSettings) -> Digests:
    """It downloads no weights. The chat template is the one in effect, which may be that of the settings."""
    base, adapter = base_and_adapter(model, weights=False)
    digests = _base_digests(base, base_location(model))
    if adapter and (files := _weights_of_adapter(adapter)):
        digests[ADAPTER] = digest([_content_of(files), _adapter_config(adapter)])
    folder = adapter if adapter and (adapter / "tokenizer_config.json").exists() else base
    options = _json_in(folder / "tokenizer_config.json")
    own_template = options.pop("chat_template", None)
    ends = _json_in(base / "generation_config.json").get("eos_token_id")
    digests[TOKENIZER] = digest([_content_of(_matching(folder, VOCABULARY_FILES)), options, ends])
    if model.chat_template:
        digests[TEMPLATE] = fingerprint(model.chat_template) or digest(model.chat_template)
    else:
        digests[TEMPLATE] = digest([_content_of(_matching(folder, TEMPLATE_FILES)), own_template])
    return digests


def changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Of the parts that both have a digest for."""
    changed = [part for part in before if now.get(part, before[part]) != before[part]]
    return list(dict.fromkeys(WEIGHTS if part == SAMPLED_WEIGHTS else part for part in changed))


def check_adapter_has_its_base(model: ModelSettings) -> None:
    """Raises if raylrl exported the model's adapter, and trained it over another base than the model now has."""
    base, adapter = base_and_adapter(model, weights=False)
    if not adapter or not (trained_over := export_metadata(model).get(START_DIGESTS)):
        return
    location = base_location(model)
    if changed := changed_parts(trained_over, _base_digests(base, location)):
        raise UsageError(
            f"The adapter {model.adapter or model.path} was trained over another base: the {' and the '.join(changed)} "
            f"of {location} differ from that one's. Give that base as the model's path, and this folder as its adapter."
            f' To try the adapter on another base, remove "{START_DIGESTS}" from its {EXPORT_MARKER}.'
        )


def start_of(model: ModelSettings) -> dict[str, Any] | None:
    """The settings that name the model that an export's RL began with. Raises if that model has changed."""
    metadata = export_metadata(model)
    if not metadata.get("start"):
        return None
    start = {key: metadata["start"].get(key) for key in ("path", "adapter")}  # A marker may set nothing else.
    if revisions := metadata.get(START_REVISIONS):
        start["revisions"] = revisions | model.revisions
    if before := metadata.get(START_DIGESTS):
        now = model_digests(model.model_copy(update=start))
        if changed := [part for part in changed_parts(before, now) if part != TEMPLATE]:
            raise UsageError(
                f"{model.path} was trained from {start['path']}, whose {' and '.join(changed)} changed since. "
                "Restore that model, or give the path of the one to compare with."
            )
    return start


def folder_digest(folder: Path) -> str:
    """Of all that transformers or peft reads in a model's folder, which must have its weights."""
    described = [file for file in _matching(folder, DESCRIPTION_FILES + TEMPLATE_FILES) if file.name != EXPORT_MARKER]
    weights = weight_files(folder) if (folder / "config.json").exists() else []
    return digest(_content_of([*described, *weights, *_weights_of_adapter(folder)]))


def file_digest(file: Path) -> str:
    """Its SHA-256. That of a large file is remembered for as long as nothing writes to the file."""
    target, status = file.resolve(), file.stat()
    if status.st_size < REMEMBERED_BYTES:
        return str(fingerprint(str(file)))
    if target.parent.name == "blobs" and HUB_BLOB.fullmatch(target.name):  # The hub's cache names a file by it.
        return target.name
    # No program can set the last of these times back, as it can the one before.
    name = digest([str(target), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with suppress(OSError):
        return (private_folder("digests") / name).read_text()
    found = str(fingerprint(str(file)))
    with suppress(OSError):
        write_whole(private_folder("digests") / name, found.encode())
    return found


def _base_digests(base: Path, location: str) -> Digests:
    """Weights in a bucket are only sampled, as the driver would else have to download them."""
    digests = {CONFIG: digest(_json_in(base / "config.json"))}
    if is_url(location):
        bucket = Store(location)
        sizes = {name: entry.size for name, entry in bucket.listing().items() if is_weight_file(name)}
        digests[SAMPLED_WEIGHTS] = sampled_digest(sizes, bucket.opened)
    elif has_weights(base):
        digests[SAMPLED_WEIGHTS] = str(fingerprint(str(base)))
    if has_weights(base):
        digests[WEIGHTS] = digest(_content_of(weight_files(base)))
    return digests


def _content_of(files: Iterable[Path]) -> list[tuple[str, str]]:
    files = sorted(set(files))
    with ThreadPoolExecutor() as threads:
        return list(zip([file.name for file in files], threads.map(file_digest, files), strict=True))


def _weights_of_adapter(folder: Path) -> list[Path]:
    return _matching(folder, ["adapter_model.safetensors", "adapter_model.bin"])


def _adapter_config(folder: Path) -> dict[str, Any]:
    """peft writes its lists of modules from sets, and so in any order."""
    config = _json_in(folder / "adapter_config.json")
    return {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in config.items()}


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _json_in(file: Path) -> dict[str, Any]:
    """Less its `PROVENANCE`. Empty if there is no such file."""
    if not file.exists():
        return {}
    try:
        return {key: value for key, value in json.loads(file.read_text("utf-8")).items() if key not in PROVENANCE}
    except (ValueError, AttributeError):
        raise UsageError(f"{file} does not hold a JSON object.") from None
