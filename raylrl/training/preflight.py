"""What is settled before Ray starts: the cheap checks on a job's models and rows, and its hub commits.

transformers' modelling code takes seconds to import, so only the checks that need it import it.
"""

import asyncio
import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress

from raylrl.config.data import EVAL, TRAIN
from raylrl.config.models import ModelSettings
from raylrl.config.settings import TEACHER
from raylrl.data.items import Item
from raylrl.data.readers import hub_repo
from raylrl.errors import UsageError, did_you_mean
from raylrl.learner.custom import CustomAdvantage, CustomLoss
from raylrl.models.architecture import Architecture
from raylrl.models.digests import check_adapter_has_its_base
from raylrl.models.files import base_and_adapter, hub_commits, stored_quantization
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.pool_client import PoolClient
from raylrl.rows.sources import Source
from raylrl.store.folder import stored_settings
from raylrl.tasks.job import Job


def check_columns(job: Job, *sources: Source) -> None:
    """If the task says nothing about its rows, tries its rollout on the first, as far as the first call to a model."""
    for own, item in ((job.of(it.key), it.items[0]) for it in sources if it.key.startswith(TRAIN)):
        if not (job.settings.is_offline or own.task.first_prompts(item.row) or own.task.is_raw(item.row)):
            asyncio.set_event_loop(None)  # Or asyncio.gather would make one, and leave tasks on it.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # This check abandons them.
                _begin_rollout(own, item)


def _begin_rollout(job: Job, item: Item) -> None:
    rollout = job.task.rollout(copy.deepcopy(item.row), EpisodeContext(job, PoolClient(job.settings), "check"))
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


def check_run_models(job: Job) -> None:
    check_models(job, job.used_models(), trained=job.task.policies)
    for name in job.task.policies:
        _check_lora(job, name)


def _check_lora(job: Job, name: str) -> None:
    """Refuses targets and layers that the user names and the model lacks. A task's defaults may suit other models."""
    model, key = job.settings.models[name], f"models.{name}.lora"
    asked = job.asked.get("models", {}).get(name, {}).get("lora", {})
    if not model.lora.rank or not (asked.get("targets") or asked.get("layers")):
        return
    stored = stored_settings(job.settings.output) if job.settings.output else {}
    if stored.get("models", {}).get(name, {}).get("lora") == model.lora.model_dump():
        return  # The run has begun, and cannot resume with another adapter.
    from raylrl.models.weights import empty_model, idle_lora_targets

    folder = base_and_adapter(model, weights=False)[0]
    empty = empty_model(folder)
    depth = empty.config.get_text_config().num_hidden_layers
    if asked.get("layers") and (model.lora.layers or 0) > depth:
        raise UsageError(f"{key}.layers is {model.lora.layers}, and {model.path} has only {depth} layers.")
    if asked.get("targets") and (idle := idle_lora_targets(folder, model)):
        modules = sorted({path.split(".")[-2] for path, weight in empty.named_parameters() if weight.ndim > 1})
        raise UsageError(
            f'{key}.targets has "{idle[0]}", which adapts nothing in {model.path}. {did_you_mean(idle[0], modules)}'
        )


def check_custom_functions(job: Job) -> None:
    """Calls a user's own loss and advantage once, on made-up tensors."""
    if loss := job.function(job.settings.loss.custom):
        CustomLoss(loss, job.settings).try_out()
    if advantage := job.function(job.settings.advantage.custom):
        CustomAdvantage(advantage, job.settings).try_out()


def check_models(job: Job, used: Sequence[str], trained: Sequence[str] = ()) -> None:
    """Finds each model's config and tokenizer, but no weights."""
    settings = job.settings
    job.api_keys()
    for name in used:
        if not settings.has_model(name):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
        if name in trained and not settings.models[name].is_hosted:
            raise UsageError(f"{name} is trained, so it needs models.{name}.path, and can have no url or alias.")
        if name in job.scorers:
            _check_scorer(job, name)
    for name in job.hosted(used):
        check_adapter_has_its_base(settings.models[name])
        if name not in job.scorers:
            job.chat(name)
            _check_quantization(settings.models[settings.target_of(name)], name, is_trained=name in trained)
            if settings.deterministic:
                _check_can_be_deterministic(settings.models[name], name)
    for name in job.task.policies if TEACHER in used and settings.distill.coef else ():
        job.check_reads_tokens_of(TEACHER, name)
        if not (sampling := settings.models[name].sampling).matches_learner or sampling.temperature != 1:
            raise UsageError(
                f"The teacher's log-probs compare only with those of plain sampling. In models.{name}.sampling, set "
                "temperature=1, and no top_p, top_k or repetition_penalty."
            )
    for name in filter(None, [*trained, job.untrained_reward_model() if trained else None]):
        _check_long_sequence_settings(settings.models[name], name, is_policy=name in trained)


def _check_quantization(model: ModelSettings, name: str, *, is_trained: bool) -> None:
    key, method = f"models.{name}", stored_quantization(model)
    if method and (is_trained or model.quantization) and not _can_dequantize(method):
        raise UsageError(
            f"{model.path} is quantised by {method}, which cannot be trained or converted. Give {key}.path the model "
            f"that it was made from. With {key}.quantization=int4 and LoRA, that trains in 4 bits."
        )
    if method and is_trained and not model.quantization:
        raise UsageError(
            f"{model.path} is stored in {method.upper()}, which cannot be trained as it is. "
            f"Set {key}.quantization=none to train a bf16 copy of it, or int4 for LoRA over a 4-bit one."
        )
    if is_trained and model.quantization == "int4" and (not model.lora.rank or model.learner.zero == 3):
        raise UsageError(f"A model in 4 bits is frozen and not sharded. Set {key}.lora.rank, and no learner.zero=3.")


def _check_can_be_deterministic(model: ModelSettings, name: str) -> None:
    if not model.gpus or model.engine_name != "vllm":
        return
    from raylrl.models.weights import empty_model

    if Architecture.of(empty_model(base_and_adapter(model, weights=False)[0])).recurrent_layers:
        raise UsageError(
            f"{model.path} has recurrent layers, for which vLLM has no deterministic kernels on a GPU. "
            f"Set deterministic=false, or models.{name}.engine=transformers."
        )


def _can_dequantize(method: str) -> bool:
    from raylrl.models.quantized_files import DEQUANTIZERS

    return method in DEQUANTIZERS


def _check_long_sequence_settings(model: ModelSettings, name: str, *, is_policy: bool) -> None:
    key, parts = f"models.{name}.learner", model.learner.sequence_parallel
    if parts == 1 and not model.learner.tiled_mlp:
        return
    if not is_policy:
        raise UsageError(f"{name} is a reward model, which cannot use {key}.sequence_parallel or tiled_mlp.")
    from raylrl.learner.logprobs import FastPaths
    from raylrl.models.weights import choose_trained, empty_model

    choose_trained(empty := empty_model(base_and_adapter(model, weights=False)[0]), model)
    # Both rest on what packing proves: that only attention and recurrent layers mix tokens.
    architecture, unpacked = Architecture.of(empty), FastPaths.of(empty, model.max_model_len).no_packing
    if parts > 1 and (reason := architecture.splitting_obstacle(parts) or unpacked):
        raise UsageError(f"{model.path} cannot use {key}.sequence_parallel={parts}: {reason}.")
    if model.learner.tiled_mlp and (unpacked or not architecture.feed_forwards):
        reason = unpacked or "its layers have no feed-forward block of their own"
        raise UsageError(f"{model.path} cannot use {key}.tiled_mlp: {reason}.")


def _check_scorer(job: Job, name: str) -> None:
    model = job.settings.models[job.settings.target_of(name)]
    if model.url:
        raise UsageError(f"{name} is a scorer, which raylrl hosts itself. Set models.{name}.path, and no url.")
    if model.lora.rank or model.special_tokens or base_and_adapter(model, weights=False)[1]:
        raise UsageError(
            f"{name} is a scorer, and can have no adapter, LoRA or new token. Give models.{name}.path a whole model."
        )


def pin_data(job: Job) -> Job:
    """Fixes each hub data set at a commit, so that every resume gets the same files."""
    data, commits = job.settings.data, {}
    for repo in filter(None, map(hub_repo, (it.path for it in data.sources(TRAIN, EVAL).values()))):
        from huggingface_hub import HfApi

        with suppress(Exception):  # Its reader says what is wrong, or finds a copy in the datasets library's cache.
            commits[repo] = (
                HfApi().resolve_revision(repo, repo_type="dataset", revision=data.revisions.get(repo)).resolved
            )
    return job.changed({"data": {"revisions": commits}}) if commits else job


def pin_models(job: Job) -> Job:
    """Fixes each hub model at a commit, so that every node and every resume gets the same files."""
    used = map(job.settings.target_of, job.used_models())
    models = {name: job.settings.models[name] for name in used}
    return job.changed(
        {"models": {name: {"revisions": hub_commits(it)} for name, it in models.items() if it.is_hosted}}
    )
