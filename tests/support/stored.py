"""Runs as they lie in their folders, made without training."""

import json

from raylrl.commands.arguments import load_job
from raylrl.store.folder import RunFolder, settings_types_by_source


def job_from(*words, command="run"):
    return load_job(list(map(str, words)), lambda: 0, command)


def stored(folder, *words):
    """Writes the settings of a run with these words, and returns its folder."""
    job = job_from(*words, f"output={folder}")
    RunFolder(folder).write_settings(job.settings, {}, job.user_settings, settings_types_by_source(job))
    return folder


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
