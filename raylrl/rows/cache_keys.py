"""Digests everything that a source's checked or prepared rows depend on, into one key for the cache.

A source is one file, folder or data set of rows, and a job is a task with its settings. To prepare rows is to have the
task turn raw logs into training rows, often with a model's help. Files count by their content, and not by their names
or times. A model is *hosted* if raylrl loads its weights, and does not call it at a URL.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import psutil

import raylrl
from raylrl.config.kinds import Kind, setting_leaves
from raylrl.config.models import ModelSettings
from raylrl.config.traits import Trait, fields_with_trait
from raylrl.data.sequences import pickled
from raylrl.errors import UsageError
from raylrl.filesystem import is_url
from raylrl.models.digests import SAMPLED_WEIGHTS_PART, WEIGHTS_PART, file_digest, model_digests
from raylrl.models.files import (
    CONFIG_AND_TOKENIZER_FILES,
    base_location,
    digest_if_local_path,
    fetch_base_and_adapter,
    hub_commits,
)
from raylrl.rows.validation import has_pure_checks
from raylrl.tasks.job import Job

SETTINGS_THAT_SHAPE_PROMPTS = set(fields_with_trait(Trait.AFFECTS_PROMPTS, ModelSettings))
"""The settings of a model that affect how long a prompt is, or may be."""
TOKENIZER_FILE_PATTERNS = [*CONFIG_AND_TOKENIZER_FILES, "additional_chat_templates/*"]
"""The small files in a model's folder: its config, its tokenizer and its chat templates."""


def checked_rows_cache_key(job: Job, key: str, content: str | None, length_check: object) -> str | None:
    """Returns the cache key for a source's checked rows, or None unless it is surely safe to cache them.

    `key` is the source's setting, such as `data.train`, and `content` is a digest of its files. `length_check` is the
    function that checks each row's length, if any.
    """
    task = job.task
    code = job.spec.code  # This says where the task's class is defined, and `source_code()` reads that file.
    if content is None or not has_pure_checks(task):  # Checks are pure if they depend only on their declared inputs.
        return None
    try:
        installed_code = _installed_code()
        if installed_code is None:
            return None
        # A module's neighbours are the user's other files that it imports. `task.prompts` are the prompt templates.
        task_inputs = [code.source_code(), code.module.neighbours, code.class_name, code.name, dict(task.prompts)]
        row_inputs = [list(task.columns), task.policies, task.validation_inputs(), job.settings.data.model_dump()]
        length_inputs = _length_inputs(job, length_check) if length_check else None
    except (UsageError, OSError):  # If the fault matters, reading the rows reports it.
        return None
    all_inputs = [key, content, installed_code, task_inputs, row_inputs, length_inputs]
    # What JSON cannot hold is pickled. repr() would not do, as it cuts long arrays short and shows little of an object.
    text = json.dumps(all_inputs, default=lambda value: pickled(value).hex())
    return hashlib.sha256(text.encode()).hexdigest()


def preparation_digest(job: Job) -> str:
    """Returns a digest of all that decides what the job's task makes of a raw row.

    The task's `preparation_inputs` name models, functions and files only by their paths. So this adds the content of
    each one whose path appears among those inputs.
    """
    inputs_text = repr(job.task.preparation_inputs())
    contents: list[object] = []
    for model in job.settings.models.values():
        if model.is_hosted and repr(model.path) in inputs_text:
            contents.append(_model_content(model))
    for reference, function in job.spec.functions.items():
        if repr(reference) in inputs_text:
            contents.append([function.module.source, function.module.neighbours])
    for leaf in setting_leaves(job.settings.model_dump(), type(job.settings)):
        # A leaf is a single value among the settings. A setting of the kind `PLACE` is a path, and one with no declared
        # kind may be too. Taking some text for a file's name by mistake costs at most a cache miss.
        may_name_a_file = leaf.kind in (Kind.PLACE, None) and isinstance(leaf.value, str | Path)
        if may_name_a_file and repr(str(leaf.value)) in inputs_text:
            # The value may be any text. pathlib raises errors for some, where os.path does not.
            file = os.path.expanduser(leaf.value)  # noqa: PTH111
            if os.path.isfile(file):  # noqa: PTH113
                contents.append(file_digest(Path(file)))
    code = job.spec.code
    key_text = repr([code.source_code(), code.module.neighbours, inputs_text, contents])
    return hashlib.sha256(key_text.encode()).hexdigest()


def _model_content(model: ModelSettings) -> object:
    """Returns the digests and hub commits that identify a model, or None if the model cannot be found.

    The weights of a model on the hub or in a bucket may not be on this node yet, and the key must not change once they
    are. So the digests that need a local copy are left out. One digest covers all the weights, and another only samples
    of them, which can be read straight from a bucket.
    """
    try:
        digests = model_digests(model)
        commits = hub_commits(model)
        location = base_location(model)
    except UsageError:  # If the preparation needs this model, it will say what is wrong.
        return None
    is_on_hub = location in commits
    if is_on_hub or is_url(location):
        digests.pop(WEIGHTS_PART, None)
    if is_on_hub:
        digests.pop(SAMPLED_WEIGHTS_PART, None)
    return digests, commits


def _installed_code() -> object | None:
    """Returns the versions of Python and of every package, and a digest of each of raylrl's own files.

    Returns None if a package or a file has changed since this process started, as the process may then be running
    older code than the disk has.
    """
    source_files = sorted(Path(raylrl.__file__).parent.rglob("*.py"))
    package_records: list[Path] = []
    for folder in sys.path:
        package_records.extend(Path(folder).glob("*.dist-info"))
    last_change = max(path.stat().st_mtime for path in (*source_files, *package_records))
    if last_change > psutil.Process().create_time():
        return None
    package_versions = sorted({record.name for record in package_records})  # Such as "numpy-2.1.0.dist-info".
    return sys.version, package_versions, [digest_if_local_path(str(file)) for file in source_files]


def _length_inputs(job: Job, length_check: object) -> object:
    """Returns all that decides whether `length_check` finds a row too long."""
    settings = job.settings
    length_check_name = getattr(length_check, "__qualname__", type(length_check).__qualname__)
    run_settings = [settings.system_prompt, settings.algo, bool(settings.eval.every), settings.eval.sampling.max_tokens]
    tokenizers = [_tokenizer_inputs(settings.models[policy]) for policy in job.task.policies]
    return [length_check_name, run_settings, tokenizers]


def _tokenizer_inputs(model: ModelSettings) -> object:
    """Returns all that decides how many tokens a model's prompt has and may have. A model behind a URL gives None."""
    if not model.is_hosted:
        return None
    file_digests = []
    base_and_adapter_folders = fetch_base_and_adapter(model, download_weights=False)
    for folder in base_and_adapter_folders:
        if folder is None:  # The model has no adapter.
            continue
        for pattern in TOKENIZER_FILE_PATTERNS:
            for file in sorted(folder.glob(pattern)):
                file_digests.append((file.name, digest_if_local_path(str(file))))
    template_digest = digest_if_local_path(model.chat_template)  # This is None unless the setting names a file.
    contents = [file_digests, template_digest]
    return [contents, model.model_dump(include=SETTINGS_THAT_SHAPE_PROMPTS), model.sampling.max_tokens]
