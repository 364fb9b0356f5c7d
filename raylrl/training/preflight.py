"""The cheap checks on a job's models, rows and functions, which are made before Ray starts and any weights load.

transformers' modelling code takes seconds to import, so only the checks that need it import it. Those checks build an
*empty* model, which has every module of the real one but no weights.

A *job* is a task with its settings, and its *roles* say which models it runs and which of them it trains. A *source* is
one data set, whose `key` is the setting that names it, such as `data.train`. raylrl loads a *hosted* model itself, as
opposed to calling a URL. A *scorer* is a model that gives scores and no text: a reward model or an encoder.

An *alias* is an entry under `models` that uses another entry's weights.
"""

import asyncio
import copy
import warnings
from pathlib import Path

from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.config.models import ModelSettings
from raylrl.config.settings import TEACHER_MODEL
from raylrl.data.items import Item
from raylrl.errors import UsageError, did_you_mean
from raylrl.learner.custom import CustomAdvantage, CustomLoss
from raylrl.models.architecture import Architecture
from raylrl.models.digests import check_adapter_has_its_base
from raylrl.models.files import fetch_base_and_adapter, stored_quantization
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.pool_client import PoolClient
from raylrl.rows.sources import Source
from raylrl.store.folder import stored_settings
from raylrl.tasks.job import Job
from raylrl.tasks.roles import Roles


def check_rows_have_task_columns(job: Job, *sources: Source) -> None:
    """Raises if the task reads a column that the first training row of a source lacks.

    A row for which the task's `first_prompts` gives a prompt, or that the task first converts (`is_raw`), was checked
    as it was read. For any other row, this runs the rollout as far as its first call to a model.
    """
    if not job.roles.runs_rollouts:
        return
    for source in sources:
        if not source.setting_key.startswith(DATA_TRAIN_KEY):
            continue
        source_job = job.for_source(source.setting_key)  # Each source may have a task and columns of its own.
        first_item = source.items[0]
        if source_job.task.first_prompts(first_item.row) or source_job.task.is_raw(first_item.row):
            continue
        asyncio.set_event_loop(None)  # Otherwise asyncio.gather would make an event loop, and leave tasks on it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # The rollout is left unfinished.
            _begin_rollout(source_job, first_item)


def _begin_rollout(job: Job, item: Item) -> None:
    """Runs the task's rollout until it first waits for something, and explains a KeyError for a missing column."""
    context = EpisodeContext(job, PoolClient(job.settings), episode_id="check")  # This client reaches no model.
    rollout = job.task.rollout(copy.deepcopy(item.row), context)
    try:
        rollout.send(None)  # This drives the coroutine by hand, with no event loop.
    except KeyError as error:
        missing_key = error.args[0] if error.args else None
        if isinstance(missing_key, str) and missing_key not in item.row:
            columns = ", ".join(item.row)
            raise UsageError(f'The task reads "{missing_key}", and row {item.id} has only: {columns}.') from None
    except Exception:  # Without models or an event loop, any other failure may be this check's own doing.
        return
    finally:
        rollout.close()


def check_custom_functions(job: Job) -> None:
    """Calls a user's own loss and advantage functions once, on made-up tensors, so that a fault in them shows now."""
    loss = job.user_function(job.settings.loss.custom)
    if loss:
        CustomLoss(loss, job.settings).try_out()
    advantage = job.user_function(job.settings.advantage.custom)
    if advantage:
        CustomAdvantage(advantage, job.settings).try_out()


def check_models_can_train(job: Job) -> None:
    """Raises unless every model of a training run can be loaded, and trained as its settings say."""
    check_models_can_load(job, job.roles)
    for name in job.roles.trained_models:
        _check_lora(job, name)


def check_models_can_load(job: Job, roles: Roles) -> None:
    """Raises unless each model that `roles` names can be loaded. This reads configs and tokenizers, but no weights."""
    settings = job.settings
    job.api_keys()  # This raises if a key is missing from the environment.
    for name in roles.required_models:
        if not settings.has_model(name):
            raise UsageError(f"Set models.{name}.path to a hub id or a folder.")
        if name in roles.trained_models and not settings.models[name].is_hosted:
            raise UsageError(f"{name} is trained, so it needs models.{name}.path, and can have no url or alias.")
        if name in roles.scorer_models:
            _check_scorer(job, name)

    for name in roles.hosted_models:
        model = settings.models[name]
        check_adapter_has_its_base(model)
        if name not in roles.scorer_models:
            job.chat(name)  # This raises if the tokenizer or the chat template does not load.
            _check_quantization(model, name, is_trained=name in roles.trained_models)
            if settings.deterministic:
                _check_can_be_deterministic(model, name)

    if TEACHER_MODEL in roles.required_models and settings.distill.coef:
        for name in job.task.policies:
            _check_can_distill_into(job, name)
    for learner in roles.learner_roles:
        # A learner has the name of the model that it trains. An untrained reward model is one that this run must train.
        is_reward_model = learner.name == roles.reward_model_to_train
        _check_long_sequence_settings(settings.models[learner.name], learner.name, is_reward_model=is_reward_model)


def _check_scorer(job: Job, name: str) -> None:
    """Raises unless the encoder or reward model `name` is a whole model that raylrl hosts."""
    model = job.settings.models[job.settings.resolve_alias(name)]
    if model.url:
        raise UsageError(f"{name} is a scorer, which raylrl hosts itself. Set models.{name}.path, and no url.")
    if model.lora.rank or model.special_tokens or _is_adapter(model):
        raise UsageError(
            f"{name} is a scorer, and can have no adapter, LoRA or new token. Give models.{name}.path a whole model."
        )


def _is_adapter(model: ModelSettings) -> bool:
    _, adapter_folder = fetch_base_and_adapter(model, download_weights=False)
    return bool(adapter_folder)


def _base_folder_without_weights(model: ModelSettings) -> Path:
    """Returns the folder with the config of the base model. No weight files are downloaded into it."""
    base_folder, _adapter_folder = fetch_base_and_adapter(model, download_weights=False)
    return base_folder


def _check_can_distill_into(job: Job, name: str) -> None:
    """Raises unless the teacher can give log-probs for the policy `name`'s tokens that compare with the policy's."""
    job.check_can_give_logprobs(TEACHER_MODEL, name)
    sampling = job.settings.models[name].sampling
    if not sampling.is_plain_softmax or sampling.temperature != 1:
        raise UsageError(
            f"The teacher's log-probs compare only with those of plain sampling. In models.{name}.sampling, set "
            "temperature=1, and no top_p, top_k or repetition_penalty."
        )


def _check_lora(job: Job, name: str) -> None:
    """Refuses LoRA targets and layers that the user names and the model lacks.

    A task's own defaults are not checked, as they may name modules that only other models have.
    """
    model = job.settings.models[name]
    users_settings = job.user_settings  # These are only what the user has set, without any defaults.
    users_lora = users_settings.get("models", {}).get(name, {}).get("lora", {})
    if not model.lora.rank or not (users_lora.get("targets") or users_lora.get("layers")):
        return
    # A run that has begun cannot resume with other LoRA settings, so the user could not act on an error.
    if _has_begun_with_this_lora(job, name):
        return
    from raylrl.models.weights import ineffective_lora_targets, meta_device_model

    key = f"models.{name}.lora"
    base_folder = _base_folder_without_weights(model)
    empty = meta_device_model(base_folder)
    layer_count = empty.config.get_text_config().num_hidden_layers
    if users_lora.get("layers") and (model.lora.layers or 0) > layer_count:
        raise UsageError(f"{key}.layers is {model.lora.layers}, and {model.path} has only {layer_count} layers.")
    if not users_lora.get("targets"):
        return
    unmatched_targets = ineffective_lora_targets(base_folder, model)
    if unmatched_targets:
        module_names = set()
        for path, weight in empty.named_parameters():
            if weight.ndim > 1:
                module_names.add(path.split(".")[-2])  # For "layers.0.mlp.up_proj.weight", this is "up_proj".
        target = unmatched_targets[0]
        raise UsageError(
            f'{key}.targets has "{target}", which adapts nothing in {model.path}. {did_you_mean(target, module_names)}'
        )


def _has_begun_with_this_lora(job: Job, name: str) -> bool:
    """Returns whether the output folder holds a run whose policy `name` has the same LoRA settings."""
    if not job.settings.output:
        return False
    stored_models = stored_settings(job.settings.output).get("models", {})
    return stored_models.get(name, {}).get("lora") == job.settings.models[name].lora.model_dump()


def _check_quantization(model: ModelSettings, name: str, *, is_trained: bool) -> None:
    """Raises if the model is quantised, in its files or by its settings, in a way that the job cannot use."""
    key = f"models.{name}"
    stored_method = stored_quantization(model)  # Such as "fp8" or "gptq", or None if its files are not quantised.
    if stored_method:
        must_be_converted = is_trained or model.quantization is not None
        if must_be_converted and not _can_dequantize(stored_method):
            raise UsageError(
                f"{model.path} is quantised by {stored_method}, which cannot be trained or converted. Give {key}.path "
                f"the model that it was made from. With {key}.quantization=int4 and LoRA, that trains in 4 bits."
            )
        if is_trained and not model.quantization:
            raise UsageError(
                f"{model.path} is stored in {stored_method.upper()}, which cannot be trained as it is. "
                f"Set {key}.quantization=none to train a bf16 copy of it, or int4 for LoRA over a 4-bit one."
            )
    if is_trained and model.quantization == "int4" and (not model.lora.rank or model.learner.zero == 3):
        raise UsageError(f"A model in 4 bits is frozen and not sharded. Set {key}.lora.rank, and no learner.zero=3.")


def _can_dequantize(method: str) -> bool:
    from raylrl.models.quantized_files import DEQUANTIZERS

    return method in DEQUANTIZERS


def _check_can_be_deterministic(model: ModelSettings, name: str) -> None:
    """Raises if the model's engine cannot sample the same replies twice."""
    if not model.gpus or model.engine_name != "vllm":
        return
    from raylrl.models.weights import meta_device_model

    base_folder = _base_folder_without_weights(model)
    if Architecture.of(meta_device_model(base_folder)).recurrent_layer_count:
        raise UsageError(
            f"{model.path} has recurrent layers, for which vLLM has no deterministic kernels on a GPU. "
            f"Set deterministic=false, or models.{name}.engine=transformers."
        )


def _check_long_sequence_settings(model: ModelSettings, name: str, *, is_reward_model: bool) -> None:
    """Raises if `learner.sequence_parallel` or `learner.tiled_mlp` is set for a model that cannot use it."""
    key = f"models.{name}.learner"
    sequence_parallel = model.learner.sequence_parallel
    if sequence_parallel == 1 and not model.learner.tiled_mlp:
        return
    if is_reward_model:
        raise UsageError(f"{name} is a reward model, which cannot use {key}.sequence_parallel or tiled_mlp.")
    from raylrl.learner.logprobs import FastPathObstacles
    from raylrl.models.weights import meta_device_model, set_trainable_parameters

    base_folder = _base_folder_without_weights(model)
    empty = meta_device_model(base_folder)
    set_trainable_parameters(empty, model)  # This adds any adapter, and freezes what is not trained.
    architecture = Architecture.of(empty)
    # Both settings cut a sequence into parts. That is safe only if nothing but attention and recurrent layers mixes
    # tokens, which is also the condition for packing several sequences into one.
    packing_obstacle = FastPathObstacles.of(empty, model.max_model_len).packing_obstacle
    if sequence_parallel > 1:
        obstacle = architecture.sequence_parallel_obstacle(sequence_parallel) or packing_obstacle
        if obstacle:
            raise UsageError(f"{model.path} cannot use {key}.sequence_parallel={sequence_parallel}: {obstacle}.")
    if model.learner.tiled_mlp and (packing_obstacle or not architecture.feed_forward_modules):
        obstacle = packing_obstacle or "its layers have no feed-forward block of their own"
        raise UsageError(f"{model.path} cannot use {key}.tiled_mlp: {obstacle}.")
