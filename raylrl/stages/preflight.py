"""The cheap checks on a job's models and rows, made before Ray starts."""

import copy
from collections.abc import Sequence

from raylrl.actors.placement import gpus_by_role
from raylrl.errors import RunError, UsageError
from raylrl.job import Job
from raylrl.models.files import fetch
from raylrl.rollout.context import EpisodeContext
from raylrl.stages.dataset import Source


def check_columns(job: Job, source: Source) -> None:
    """If the task says nothing about its rows, tries its rollout on the first, as far as the first call to a model."""
    task, item = job.task, source.items[0]
    if task.first_prompts(item.row) or task.is_raw(item.row):
        return
    rollout = task.rollout(copy.deepcopy(item.row), EpisodeContext(job, _no_route, "check"))
    try:
        rollout.send(None)
    except KeyError as error:
        if error.args and isinstance(error.args[0], str) and error.args[0] not in item.row:
            columns = ", ".join(item.row)
            raise UsageError(f'The task reads "{error.args[0]}", and row {item.id} has only: {columns}.') from None
    except Exception:  # Without models or an event loop, any other failure may be this check's own doing.
        return
    finally:
        rollout.close()


async def _no_route(*call: object) -> None:
    raise RunError("no model has been started")


def check_models(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> dict[str, float]:
    """Finds each model's config and tokenizer, but no weights. Returns the GPUs that each role needs."""
    settings = job.settings
    job.api_keys()
    for name in used:
        if not settings.has_model(name):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
        if name in trained and not settings.models[name].is_hosted:
            raise UsageError(f"{name} is trained, so it needs models.{name}.path, and can have no url or alias.")
        if name in job.task.scorers:
            _check_scorer(job, name)
    hosted = [name for name in dict.fromkeys(map(settings.target_of, used)) if settings.models[name].is_hosted]
    for name in hosted:
        if name not in job.task.scorers:
            job.chat(name)
    return gpus_by_role(settings, hosted, trained)


def _check_scorer(job: Job, name: str) -> None:
    model = job.settings.models[job.settings.target_of(name)]
    if model.url:
        raise UsageError(f"{name} is a scorer, which raylrl hosts itself. Set models.{name}.path, and no url.")
    if model.adapter or model.lora.rank or not (fetch(str(model.path), weights=False) / "config.json").exists():
        raise UsageError(f"{name} is a scorer, and can have no adapter or LoRA. Give models.{name}.path a whole model.")
