"""The cheap checks on a job's models, made before Ray starts."""

from collections.abc import Sequence

from raylrl.actors.placement import gpus_by_role
from raylrl.errors import UsageError
from raylrl.job import Job
from raylrl.models.files import fetch


def check_models(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> dict[str, float]:
    """Finds each model's config and tokenizer, but no weights. Returns the GPUs that each role needs."""
    settings = job.settings
    job.api_keys()
    for name in used:
        if not settings.has_model(name):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
        if name in trained and not settings.models[name].is_hosted:
            raise UsageError(f"{name} is trained, so it needs models.{name}.path, and can have no url or alias.")
    hosted = [name for name in dict.fromkeys(map(settings.target_of, used)) if settings.models[name].is_hosted]
    for name in hosted:
        if name in job.task.scorers:
            fetch(str(settings.models[name].path), weights=False)
        else:
            job.chat(name)
    return gpus_by_role(settings, hosted, trained)
