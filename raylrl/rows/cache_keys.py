"""Everything that a source's valid or prepared rows depend on, as one key for the cache. Files count by content."""

import hashlib
import json
import os
import sys
from pathlib import Path

import psutil

import raylrl
from raylrl.config.kinds import Kind, leaves
from raylrl.config.models import ModelSettings
from raylrl.config.traits import Trait, names_with
from raylrl.data.sequences import pickled
from raylrl.errors import UsageError
from raylrl.filesystem import is_url
from raylrl.models.digests import SAMPLED_WEIGHTS, WEIGHTS, file_digest, model_digests
from raylrl.models.files import DESCRIPTION_FILES, base_and_adapter, base_location, fingerprint, hub_commits
from raylrl.rows.validation import has_pure_checks
from raylrl.tasks.job import Job

SHAPES_PROMPTS = set(names_with(Trait.SHAPES_PROMPTS, ModelSettings))


def rows_key(job: Job, key: str, content: str | None, measure: object) -> str | None:
    """For the rows of the source `key`, whose digest is `content`, once `measure` has checked their lengths.

    When in doubt there is no key.
    """
    task, settings, code = job.task, job.settings, job.spec.code
    if content is None or not has_pure_checks(task):
        return None
    try:
        if (installed := _installed_code()) is None:
            return None
        of_task = code.text(), code.module.neighbours, code.class_name, code.name, dict(task.prompts)
        of_rows = list(task.columns), task.policies, task.validation_inputs(), settings.data.model_dump()
        of_lengths = measure and [
            getattr(measure, "__qualname__", type(measure).__qualname__),
            (settings.system_prompt, settings.algo, bool(settings.eval.every), settings.eval.sampling.max_tokens),
            [_tokenizer_inputs(settings.models[it]) for it in task.policies],
        ]
    except (UsageError, OSError):  # Reading the rows reports that in its turn, if it matters.
        return None
    # repr() would not do, as it cuts long arrays short and shows nothing of most objects.
    text = json.dumps([key, content, installed, of_task, of_rows, of_lengths], default=lambda it: pickled(it).hex())
    return hashlib.sha256(text.encode()).hexdigest()


def preparation_key(job: Job) -> str:
    """For what the job's task makes of a raw row.

    The task's `preparation_inputs` name models, functions and files by their paths. What those hold is added here.
    """
    inputs, contents = repr(job.task.preparation_inputs()), list[object]()
    for model in job.settings.models.values():
        if model.is_hosted and repr(model.path) in inputs:
            contents.append(_model_content(model))
    for reference, function in job.spec.functions.items():
        if repr(reference) in inputs:
            contents.append([function.module.source, function.module.neighbours])
    for leaf in leaves(job.settings.model_dump(), type(job.settings)):
        # A plain `str` may name a file too. If it is only like a file's name, that costs at most a new preparation.
        if leaf.kind in (Kind.PLACE, None) and isinstance(leaf.value, str | Path) and repr(str(leaf.value)) in inputs:
            file = os.path.expanduser(leaf.value)  # noqa: PTH111 (pathlib's raises for much text)
            if os.path.isfile(file):  # noqa: PTH113
                contents.append(file_digest(Path(file)))
    code = job.spec.code
    return hashlib.sha256(repr([code.text(), code.module.neighbours, inputs, contents]).encode()).hexdigest()


def _model_content(model: ModelSettings) -> object:
    """A hub's or a bucket's weights may not be on this node yet, and the key must not change once they are."""
    try:
        digests, commits = model_digests(model), hub_commits(model)
        location = base_location(model)
    except UsageError:  # If the preparation needs this model, it will say what is wrong.
        return None
    if is_url(location) or location in commits:
        digests.pop(WEIGHTS, None)
    if location in commits:
        digests.pop(SAMPLED_WEIGHTS, None)
    return digests, commits


def _installed_code() -> object | None:
    """raylrl's own, and every package's version. None if any is newer than this process, which may have the old one."""
    files = sorted(Path(raylrl.__file__).parent.rglob("*.py"))
    packages = [it for folder in sys.path for it in Path(folder).glob("*.dist-info")]
    if max(it.stat().st_mtime for it in (*files, *packages)) > psutil.Process().create_time():
        return None
    return sys.version, sorted({it.name for it in packages}), [fingerprint(str(it)) for it in files]


def _tokenizer_inputs(model: ModelSettings) -> object:
    if not model.is_hosted:
        return None
    folders = filter(None, base_and_adapter(model, weights=False))
    patterns = [*DESCRIPTION_FILES, "additional_chat_templates/*"]
    files = [file for folder in folders for pattern in patterns for file in sorted(folder.glob(pattern))]
    contents = [(it.name, fingerprint(str(it))) for it in files], fingerprint(model.chat_template)
    return contents, model.model_dump(include=SHAPES_PROMPTS), model.sampling.max_tokens
