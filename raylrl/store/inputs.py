"""What a run depends on beside its settings, as a checkpoint's `inputs`. Files may move, and may not change."""

from collections.abc import Mapping
from typing import Any

from raylrl.config.kinds import Kind, leaves
from raylrl.config.models import ModelSettings
from raylrl.errors import StorageError, UsageError
from raylrl.models.digests import ADAPTER, TEMPLATE, WEIGHTS, Digests, changed_parts, model_digests
from raylrl.models.files import fingerprint
from raylrl.records import digest
from raylrl.tasks.job import Job

# An input's key is a setting's, or "PART of SETTING". Earlier releases stored only the first kind.
OF = " of "
NAMES, TEXT = "names", "text"
FINGERPRINTED = {"path": WEIGHTS, "adapter": ADAPTER, "chat_template": TEMPLATE}


def input_digests(job: Job, data_digests: Mapping[str, str]) -> dict[str, str]:
    """`data_digests` are by each source's key."""
    inputs = {"task": job.spec.code.name} | dict(data_digests)
    for name in job.settings.prompts:
        inputs[f"prompts.{name}"] = digest(job.spec.prompts[name])
    for source, spec in job.spec.sources.items():
        for name in spec.settings.get("prompts", {}):
            inputs[f"{TEXT}{OF}{source}.prompts.{name}"] = digest(spec.prompts[name])
    for name, model in job.settings.models.items():
        if model.is_hosted:
            inputs |= _fingerprints(name, model)
        if name in job.roles.hosted_models:
            inputs |= _parts_if_found(name, model)
    return inputs | _names_of_code(job)


def check_model_is_unchanged(name: str, model: ModelSettings, inputs: Mapping[str, str]) -> None:
    """Raises unless the model's files are still those that a run with these `inputs` was trained with."""
    if changed := changed_in_model(name, inputs, _fingerprints(name, model) | _parts(name, model)):
        raise UsageError(
            f"{model.path} does not have the {' and the '.join(changed)} that {name} was trained with. "
            "Put back the model as it was, and try again."
        )


def content_and_count(source_digest: str) -> tuple[str, int | None]:
    """The parts of a source's digest: one of the rows as they were read, and how many of those were valid."""
    content, _, count = source_digest.partition("-")
    return content, int(count) if count.isdecimal() else None


def parts_of(key: str, inputs: Mapping[str, str]) -> Digests:
    """The digest of each part of what `key` names, such as the tokenizer of models.policy."""
    suffix = OF + key
    return {name.removesuffix(suffix): found for name, found in inputs.items() if name.endswith(suffix)}


def changed_in_model(name: str, before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The parts of one model that differ between two sets of inputs, as far as both tell."""
    key = f"models.{name}"
    changed = changed_parts(parts_of(key, before), parts_of(key, now))
    if not parts_of(key, before):  # A checkpoint of an earlier release has only these.
        for setting, part in FINGERPRINTED.items():
            stored = before.get(f"{key}.{setting}")
            if stored and now.get(f"{key}.{setting}", stored) != stored:
                changed.append(part)
    return changed


def has_only_moved(key: str, before: Any, inputs: Mapping[str, str]) -> bool:
    """Whether the setting `key` names code, by the same names as `before`. The code itself may be mended."""
    return parts_of(key, inputs).get(NAMES) == _without_folders(before)


def _fingerprints(name: str, model: ModelSettings) -> dict[str, str]:
    inputs = {}
    for setting in FINGERPRINTED:
        if found := fingerprint(getattr(model, setting)):
            inputs[f"models.{name}.{setting}"] = found
    return inputs


def _parts(name: str, model: ModelSettings) -> dict[str, str]:
    return {f"{part}{OF}models.{name}": found for part, found in model_digests(model).items()}


def _parts_if_found(name: str, model: ModelSettings) -> dict[str, str]:
    """A model that is not there is reported by the check of the models. A bucket that fails is reported here."""
    try:
        return _parts(name, model)
    except StorageError:
        raise
    except UsageError:
        return {}


def _names_of_code(job: Job) -> dict[str, str]:
    """For each setting that names a function, a source's task or a reward model: its value without the folders."""
    named = set[str]()
    for own in (job, *job.of_sources):
        named.update(own.spec.functions, own.settings.implied_models(own.settings.model_dump()).values())
    values: dict[str, list[str]] = {}
    keys = set()
    for leaf in leaves(job.settings.model_dump(), type(job.settings)):
        if not isinstance(leaf.value, str) or leaf.kind not in (None, Kind.CODE):
            continue
        values.setdefault(leaf.key, []).append(leaf.value)
        parts = [part.strip() for part in (leaf.value, *leaf.value.split(","))]
        if leaf.kind is Kind.CODE or any(part in named or part.partition(":")[2] in named for part in parts):
            keys.add(leaf.key)
    return {f"{NAMES}{OF}{key}": _without_folders(values[key]) for key in sorted(keys)}


def _without_folders(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return ",".join(part.strip().removeprefix("model:").rpartition("/")[2] for part in text.split(","))
