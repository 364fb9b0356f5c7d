"""The cheap checks on a job's models and rows, made before Ray starts."""

import asyncio
import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace

from raylrl.cluster.claims import SANDBOX, Claim, learner_claim, pool_claim, rollout_claim
from raylrl.data.items import Item
from raylrl.errors import RunError, UsageError
from raylrl.job import Job
from raylrl.learner.custom import CustomAdvantage, CustomLoss
from raylrl.models.files import base_and_adapter
from raylrl.rollout.context import EpisodeContext
from raylrl.stages.dataset import Source
from raylrl.stages.reward_model import untrained_reward_model


def check_columns(job: Job, source: Source) -> None:
    """If the task says nothing about its rows, tries its rollout on the first, as far as the first call to a model."""
    task, item = job.task, source.items[0]
    if not (task.first_prompts(item.row) or task.is_raw(item.row)):
        asyncio.set_event_loop(None)  # Or asyncio.gather would make one, and leave tasks on it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # This check abandons them.
            _begin_rollout(job, item)


def _begin_rollout(job: Job, item: Item) -> None:
    rollout = job.task.rollout(copy.deepcopy(item.row), EpisodeContext(job, _no_route, "check"))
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


def check_run_models(job: Job) -> None:
    if loss := job.function(job.settings.loss.custom):
        CustomLoss(loss, job.settings).try_out()
    if advantage := job.function(job.settings.advantage.custom):
        CustomAdvantage(advantage, job.settings).try_out()
    check_models(job, [*job.task.policies, *job.task.frozen_models()], trained=job.task.policies)


def run_claims(job: Job) -> list[Claim]:
    claims = claims_of(job, [*job.task.policies, *job.task.frozen_models()], trained=job.task.policies)
    if name := untrained_reward_model(job):  # It is trained and then served, not both at once.
        learner = replace(learner_claim(job.settings, name), alternative=pool_claim(job.settings, name))
        claims = [learner if claim.pool == name else claim for claim in claims]
    return claims


def check_models(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> None:
    """Finds each model's config and tokenizer, but no weights."""
    settings = job.settings
    job.api_keys()
    for name in used:
        if not settings.has_model(name):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
        if name in trained and not settings.models[name].is_hosted:
            raise UsageError(f"{name} is trained, so it needs models.{name}.path, and can have no url or alias.")
        if name in job.task.scorers:
            _check_scorer(job, name)
    for name in _hosted(job, used):
        if name not in job.task.scorers:
            job.chat(name)


def claims_of(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> list[Claim]:
    settings = job.settings
    pools = _hosted(job, used) + ([SANDBOX] if job.task.uses_sandbox else [])
    claims = [pool_claim(settings, name) for name in pools]
    return claims + [learner_claim(settings, name) for name in trained] + list(filter(None, [rollout_claim(settings)]))


def _hosted(job: Job, used: Sequence[str]) -> list[str]:
    return [it for it in dict.fromkeys(map(job.settings.target_of, used)) if job.settings.models[it].is_hosted]


def _check_scorer(job: Job, name: str) -> None:
    model = job.settings.models[job.settings.target_of(name)]
    if model.url:
        raise UsageError(f"{name} is a scorer, which raylrl hosts itself. Set models.{name}.path, and no url.")
    if model.lora.rank or model.special_tokens or base_and_adapter(model, weights=False)[1]:
        raise UsageError(
            f"{name} is a scorer, and can have no adapter, LoRA or new token. Give models.{name}.path a whole model."
        )
