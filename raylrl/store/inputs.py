"""Computes a run's *inputs*: digests of the rows, prompts and models that the run depends on beside its settings.

A resume compares the inputs. So the user may move those files, but may not change them.

A checkpoint stores the inputs as a flat dictionary. Each key is a setting, or "PART of SETTING":

    task                                  the task's name
    data.train                            a digest of the rows, a hyphen, and how many rows were valid
    prompts.judge                         a digest of that prompt's text
    text of data.train.math.prompts.judge the same, for a prompt that one source of rows has of its own
    models.policy.path                    a fingerprint (a quick hash) of the local file or folder that is named
    tokenizer of models.policy            a digest of one part of a model, wherever the model lies
    names of reward                       the functions or models that the setting names, without their folders

A job is a task together with its settings. `job.spec` describes that task: its code, the texts of its prompts, the
functions that its settings name, and a spec of the same kind for each named source of rows. A model is *hosted* if
raylrl loads its weights, and does not call it at a URL.
"""

from collections.abc import Mapping
from typing import Any

from raylrl.config.kinds import Kind, setting_leaves
from raylrl.config.models import ModelSettings
from raylrl.errors import StorageError, UsageError
from raylrl.models.digests import ADAPTER_PART, TEMPLATE_PART, WEIGHTS_PART, Digests, changed_parts, model_digests
from raylrl.models.files import digest_if_local_path
from raylrl.records import digest
from raylrl.tasks.job import Job

PART_SEPARATOR = " of "
# These are the two PARTs that do not belong to a model.
NAMES_PART = "names"
TEXT_PART = "text"
PART_NAMED_BY_SETTING = {"path": WEIGHTS_PART, "adapter": ADAPTER_PART, "chat_template": TEMPLATE_PART}
"""The settings of a model that get a fingerprint, each with the part of the model that it names."""


def input_digests(job: Job, data_digests: Mapping[str, str]) -> dict[str, str]:
    """Returns the job's inputs. `data_digests` has the digest of each source of rows, by the source's setting."""
    inputs = {"task": job.spec.code.name, **data_digests}
    for name in job.settings.prompts:
        inputs[f"prompts.{name}"] = digest(job.spec.prompts[name])
    for source_key, source_spec in job.spec.sources.items():
        for name in source_spec.settings.get("prompts", {}):
            inputs[f"{TEXT_PART}{PART_SEPARATOR}{source_key}.prompts.{name}"] = digest(source_spec.prompts[name])
    for name, model in job.settings.models.items():
        if model.is_hosted:
            inputs |= _fingerprints(name, model)
        if name in job.roles.hosted_models:  # The settings may also list hosted models that this run does not load.
            inputs |= _part_digests_if_found(name, model)
    return inputs | _names_of_code(job)


def check_model_is_unchanged(name: str, model: ModelSettings, inputs: Mapping[str, str]) -> None:
    """Raises unless the model's files are still those that a run with these `inputs` was trained with."""
    present_inputs = _fingerprints(name, model) | _part_digests(name, model)
    changed = changed_model_parts(name, before=inputs, now=present_inputs)
    if changed:
        raise UsageError(
            f"{model.path} does not have the {' and the '.join(changed)} that {name} was trained with. "
            "Put back the model as it was, and try again."
        )


def hash_and_valid_count(source_digest: str) -> tuple[str, int | None]:
    """Returns the two parts of a source's digest: the hash of its rows as they were read, and how many were valid."""
    content_hash, _, valid_count = source_digest.partition("-")
    if not valid_count.isdecimal():
        return content_hash, None
    return content_hash, int(valid_count)


def digests_by_part_of(key: str, inputs: Mapping[str, str]) -> Digests:
    """Returns the inputs of the form "PART of KEY", by part. For `models.policy`, one such part is "tokenizer"."""
    suffix = PART_SEPARATOR + key
    digests_by_part = {}
    for input_key, part_digest in inputs.items():
        if input_key.endswith(suffix):
            digests_by_part[input_key.removesuffix(suffix)] = part_digest
    return digests_by_part


def changed_model_parts(name: str, before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the parts of the named model, such as "tokenizer", that both sets of inputs have and that differ.

    If `before` has no digests of the model's parts, then the coarser fingerprints are compared.
    """
    model_key = f"models.{name}"
    parts_before = digests_by_part_of(model_key, before)
    if parts_before:
        return changed_parts(parts_before, digests_by_part_of(model_key, now))
    changed = []
    for setting, part in PART_NAMED_BY_SETTING.items():
        key = f"{model_key}.{setting}"
        if before.get(key) and key in now and now[key] != before[key]:
            changed.append(part)
    return changed


def names_same_code(key: str, old_value: Any, inputs: Mapping[str, str]) -> bool:
    """Returns whether the setting `key` names the same code as its `old_value` did, though perhaps in other folders.

    Only the names are compared, so that a user may mend the code itself and then resume.
    """
    return digests_by_part_of(key, inputs).get(NAMES_PART) == _without_folders(old_value)


def _fingerprints(name: str, model: ModelSettings) -> dict[str, str]:
    """Returns an input for each of the model's settings that names a file or folder on this disk."""
    inputs = {}
    for setting in PART_NAMED_BY_SETTING:
        file_fingerprint = digest_if_local_path(getattr(model, setting))
        if file_fingerprint:
            inputs[f"models.{name}.{setting}"] = file_fingerprint
    return inputs


def _part_digests(name: str, model: ModelSettings) -> dict[str, str]:
    """Returns an input for each part of the model, such as its weights and its tokenizer."""
    return {f"{part}{PART_SEPARATOR}models.{name}": part_digest for part, part_digest in model_digests(model).items()}


def _part_digests_if_found(name: str, model: ModelSettings) -> dict[str, str]:
    """Returns `_part_digests`, or an empty dictionary if the model is missing. Another check reports a missing model.

    A `StorageError`, which is a kind of `UsageError`, is still raised. It means that a folder or a cloud bucket cannot
    be read, so the model may well be there.
    """
    try:
        return _part_digests(name, model)
    except StorageError:
        raise
    except UsageError:
        return {}


def _names_of_code(job: Job) -> dict[str, str]:
    """Returns an input for each setting that names a function, a source's task or a reward model."""
    references = _functions_and_models_named(job)
    # A leaf is a single value among the settings, so a setting that is a list gives several. A leaf's kind is what its
    # setting is declared to hold, such as a reference to code, and is None for a plain value.
    values_by_key: dict[str, list[str]] = {}
    keys_that_name_code = set()
    for leaf in setting_leaves(job.settings.model_dump(), type(job.settings)):
        if not isinstance(leaf.value, str) or leaf.kind not in (None, Kind.CODE):
            continue
        values_by_key.setdefault(leaf.key, []).append(leaf.value)
        if leaf.kind is Kind.CODE or _mentions_any(leaf.value, references):
            keys_that_name_code.add(leaf.key)
    return {
        f"{NAMES_PART}{PART_SEPARATOR}{key}": _without_folders(values_by_key[key])
        for key in sorted(keys_that_name_code)
    }


def _functions_and_models_named(job: Job) -> set[str]:
    """Returns each function, and each model's path, that the job's task or a source's task finds in its settings."""
    references: set[str] = set()
    for each_job in (job, *job.source_jobs):
        references.update(each_job.spec.functions)
        # These are the models that are named outside `models`, as in reward=model:PATH.
        paths_by_model_name = each_job.settings.implied_models(each_job.settings.model_dump())
        references.update(paths_by_model_name.values())
    return references


def _mentions_any(value: str, references: set[str]) -> bool:
    """Returns whether the value, or a part of it between commas, is among `references`, with or without a prefix."""
    for text in (value, *value.split(",")):
        stripped_text = text.strip()
        _prefix, _, after_prefix = stripped_text.partition(":")  # As in model:./folder.
        if stripped_text in references or after_prefix in references:
            return True
    return False


def _without_folders(value: Any) -> str:
    """Returns the last part of each path in a setting's value, so `a/b.py:f, model:c/d` gives `b.py:f,d`."""
    values = value if isinstance(value, list) else [value]
    text = ",".join(str(element) for element in values)
    names = []
    for reference in text.split(","):
        path = reference.strip().removeprefix("model:")
        _folders, _, name = path.rpartition("/")
        names.append(name)
    return ",".join(names)
