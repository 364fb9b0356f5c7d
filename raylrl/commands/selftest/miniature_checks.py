"""The checks of `raylrl selftest models.policy.path=MODEL`, which need neither the model's weights nor a cluster.

They run on the model's *miniature*: a small model with the same architecture and random weights, which is saved in a
temporary folder. Each check returns a status, and a sentence on what it measured.

A *learner* trains the model, and an *engine* samples from it. A *sync* sends the learner's weights to the engine, in
flat *buckets*. A learner's `sequence_logprobs(ids)` returns its log-prob of each token after the first. An *export* is
the trained model, saved for transformers or peft. A `Chat` holds a model's tokenizer and chat template.

An engine is made with `is_trained=True` if a learner will be training its model, so that the engine must accept syncs.
"""

import asyncio
import math
import multiprocessing
import os
import tempfile
import textwrap
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig

from raylrl.actors.transformers.decoding_path import DecodingPath, max_decoding_logprob_gap
from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.actors.vllm_engine import VllmEngine
from raylrl.commands.selftest.results import Outcome, Results, pass_or_fail
from raylrl.commands.selftest.testbed import why_no_vllm
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.settings import Settings
from raylrl.errors import RunError, SyncError
from raylrl.learner.logprobs import FastPathObstacles, errors_against_transformers
from raylrl.models.architecture import Architecture
from raylrl.models.chat import Chat
from raylrl.models.files import copy_generation_and_processor_configs, fetch_base_and_adapter
from raylrl.models.logits import plain_logprobs
from raylrl.models.miniature import MAX_ERROR, VOCABULARY_SIZE, miniature_config, random_model
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import auto_class, load_model, meta_device_model
from raylrl.records import Batch, Example, Request
from raylrl.sync.messages import Delivery
from raylrl.sync.object_store import ObjectStoreTransport

PROMPT_IDS = list(range(20, 44))  # This is longer than the miniature's attention window.
STEPS = 2
LR = 5e-3
MAX_MODEL_LEN = 256
MAX_LOGPROB_GAP = {"float32": MAX_ERROR, "bfloat16": 0.2}
LORA_RANK_BY_CHECK = {"all weights": 0, "LoRA": 8}
VOCABULARY_MULTIPLE = 64  # The miniature's number of embedding rows is rounded up to a multiple of this.
MAX_DETAIL_CHARACTERS = 300


def check_miniature(model: ModelSettings, results: Results, groups: list[str]) -> None:
    """Builds the model's miniature, and runs on it the checks that `groups` names: learner, transformers or vllm."""
    model_folder, _adapter_folder = fetch_base_and_adapter(model, download_weights=False)
    chat = Chat("policy", model)
    weightless_model = meta_device_model(model_folder, keep_vision_and_audio=True)
    features = ", ".join(Architecture.of(weightless_model).features_beyond_llama) or "plain attention"
    results.add("architecture", "passed", f"{type(weightless_model).__name__}, with {features}")

    with tempfile.TemporaryDirectory(prefix="raylrl-miniature-") as temporary_folder:
        folder = Path(temporary_folder)
        # The learner and the engine each choose optimised code paths by a model's architecture and context length.
        # They choose for the real model here, and the checks then run those paths on the miniature.
        checks: dict[str, Callable[[], Outcome]] = {}
        if "learner" in groups:
            # For each of the learner's fast paths, this has the reason why the model cannot take it, or None.
            obstacles = FastPathObstacles.of(weightless_model, chat.max_length)
            checks["learner"] = partial(_check_learner, obstacles, folder)
        if "transformers" in groups:
            decoding_path = DecodingPath.fastest_for(weightless_model, chat.max_length)
            checks["transformers: decoding"] = partial(_check_decoding, decoding_path, folder)
        training_checks_by_engine = {"transformers": _check_training_and_export, "vllm": _check_vllm_training}
        for engine, check_training in training_checks_by_engine.items():
            if engine in groups:
                for name, lora_rank in LORA_RANK_BY_CHECK.items():
                    checks[f"{engine}: {name}"] = partial(check_training, folder, lora_rank, model.learner.compile)

        was_written = results.run_check("miniature", partial(_write_miniature, model_folder, chat.tokenizer, folder))
        if was_written:
            for name, check in checks.items():
                results.run_check(name, check)


def _write_miniature(model_folder: Path, tokenizer: Any, destination: Path) -> Outcome:
    """Saves the miniature with the real model's tokenizer, and with an embedding row for each of its tokens."""
    needed_rows = max(len(tokenizer), VOCABULARY_SIZE)
    vocabulary_size = VOCABULARY_MULTIPLE * math.ceil(needed_rows / VOCABULARY_MULTIPLE)
    miniature = random_model(miniature_config(AutoConfig.from_pretrained(model_folder), vocabulary_size))
    miniature.save_pretrained(destination)
    tokenizer.save_pretrained(destination)
    copy_generation_and_processor_configs(model_folder, destination)
    layers = miniature.config.get_text_config().num_hidden_layers
    return "passed", f"it has {layers} layers and {miniature.num_parameters() / 1e6:.1f}M random parameters"


def _check_learner(obstacles: FastPathObstacles, folder: Path) -> Outcome:
    """Compares the learner's log-probs and gradient with plain transformers', on each fast path with no obstacle."""
    miniature = load_model(folder, torch.float32, attn_implementation="eager")
    logprob_gap, gradient_error = errors_against_transformers(miniature, obstacles)
    # As text, `obstacles` is a clause that says which fast paths the learner takes, and why it leaves out the others.
    detail = (
        f"it {obstacles}. Its log-probs are off plain transformers' by {logprob_gap:.1g}, "
        f"and its gradient by {gradient_error:.1g}"
    )
    return pass_or_fail(max(logprob_gap, gradient_error) <= MAX_ERROR, detail)


def _check_decoding(path: DecodingPath, folder: Path) -> Outcome:
    """Compares the transformers engine's log-probs, as it decodes by the code path `path`, with plain transformers'."""
    logprob_gap = max_decoding_logprob_gap(path, load_model(folder, torch.float32, attn_implementation="eager"))
    # As text, `path` is a clause that says how the engine decodes.
    detail = f"it {path}. Its log-probs are off plain transformers' by {logprob_gap:.1g}"
    return pass_or_fail(logprob_gap <= MAX_ERROR, detail)


def _check_training_and_export(folder: Path, lora_rank: int, compiles: bool) -> Outcome:
    """Trains with the transformers engine, exports the result, and checks that plain transformers or peft loads it."""
    gpus = min(torch.cuda.device_count(), 1)
    # On a GPU this computes as a run would. On a CPU, fp32 allows the tightest comparison.
    dtype = "auto" if gpus else "float32"
    settings = _training_settings(folder, lora_rank, compiles, engine="transformers", dtype=dtype, gpus=gpus)

    async def start_and_train() -> tuple[Any, Outcome]:
        engine = TransformersEngine("policy", settings, is_trained=True)
        await engine.start()
        return await _train(engine, settings)

    learner, (training_status, training_detail) = asyncio.run(start_and_train())
    with tempfile.TemporaryDirectory() as temporary_folder:
        export = Path(temporary_folder, "export")
        learner.export(str(export), metadata={})
        learner_logprobs = learner.sequence_logprobs(PROMPT_IDS)
        export_fault = _export_fault(folder, export, lora_rank, learner_logprobs, learner.weight_layout().dtype)
    if export_fault:
        return "failed", f"{training_detail}; its export {export_fault}"
    return training_status, f"{training_detail}; its export loads whole, and agrees too"


@torch.no_grad()
def _export_fault(folder: Path, export: Path, lora_rank: int, learner_logprobs: list[float], dtype: str) -> str | None:
    """Returns what is wrong with an export of the miniature in `folder`, or None. `dtype` is what the learner used."""
    # A LoRA export holds only the adapter, so its base model is loaded from the miniature's folder.
    model, loading_report = _load_plainly(folder if lora_rank else export)
    if lora_rank:
        model, unmatched_names = _load_adapter(model, export)
    else:
        differing_names = WeightFiles(folder).stored_names.symmetric_difference(WeightFiles(export).stored_names)
        if differing_names:
            example_name = min(differing_names)
            return f"differs from the model's files in {example_name}"
        unmatched_names = [*loading_report["missing_keys"], *loading_report["unexpected_keys"]]
    if unmatched_names:
        return f"does not load whole: {unmatched_names[0]} is missing or unexpected"

    export_logprobs = plain_logprobs(model.eval(), torch.tensor(PROMPT_IDS))
    gaps = (export_logprobs - torch.tensor(learner_logprobs)).abs()
    # In bf16, rounding may send one token of a mixture of experts to another expert, so only the mean gap counts.
    gap = gaps.max() if dtype == "float32" else gaps.mean()
    if gap <= MAX_LOGPROB_GAP[dtype]:
        return None
    return f"is off by {gap:.1g}"


def _load_plainly(folder: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the model as transformers alone loads it, and transformers' report of the tensors that did not match."""
    model_class = auto_class(AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)


def _load_adapter(base_model: Any, adapter: Path) -> tuple[Any, list[str]]:
    """Returns the model with the adapter loaded by peft, and the names of the missing and the unexpected tensors."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict

    model = get_peft_model(base_model, PeftConfig.from_pretrained(str(adapter)))
    loading_report = model.load_adapter(str(adapter), "default", torch_device="cpu")
    # A vision model's adapter holds each tensor twice: under its name in the whole model, and under its name in the
    # text model alone. peft reports the second copy as unexpected, but it is no fault.
    loaded_names = {_name_within_layers(name) for name in get_peft_model_state_dict(model)}
    unexpected = [name for name in loading_report.unexpected_keys if _name_within_layers(name) not in loaded_names]
    return model, [*loading_report.missing_keys, *unexpected]


def _name_within_layers(tensor_name: str) -> str:
    """Returns the part of a name that is the same in a vision model and in its text model, such as "0.mlp.up_proj"."""
    _, _, ending = tensor_name.rpartition(".layers.")
    return ending


def _check_vllm_training(folder: Path, lora_rank: int, compiles: bool) -> Outcome:
    """Trains with vLLM as the engine. That happens in a new process, as vLLM can start only once in a process."""
    reason = why_no_vllm(torch.cuda.device_count())
    if reason:
        return "not run", reason
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_train_with_vllm, folder, lora_rank, compiles).result()


def _train_with_vllm(folder: Path, lora_rank: int, compiles: bool) -> Outcome:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    gpus = min(torch.cuda.device_count(), 1)
    architecture = Architecture.of(meta_device_model(folder))
    if lora_rank and architecture.expert_modules and not gpus:
        return "not run", "with LoRA, vLLM runs experts on Triton, which its build for CPUs lacks"
    # fp32 allows the tightest comparison, but vLLM has no fp32 kernels for a GPU, or for recurrent layers.
    dtype = "bfloat16" if gpus or architecture.recurrent_layer_count else "float32"
    settings = _training_settings(
        folder,
        lora_rank,
        compiles,
        engine="vllm",
        dtype=dtype,
        gpus=gpus,
        gpu_memory_utilization=0.1,
        engine_kwargs={"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8},
    )

    async def start_and_train() -> Outcome:
        engine = VllmEngine("policy", settings, is_trained=True)
        await engine.start()
        try:
            _, training_outcome = await _train(engine, settings)
            return training_outcome
        finally:
            engine.stop()

    try:
        return asyncio.run(start_and_train())
    except SyncError as error:
        return "failed", f"it refuses the sync: {error}"
    except RunError as error:
        detail = textwrap.shorten(str(error), MAX_DETAIL_CHARACTERS)
        if gpus:
            return "failed", detail
        return "not run", detail  # vLLM's build for CPUs lacks many kernels, which says nothing about a GPU.


def _training_settings(folder: Path, lora_rank: int, compiles: bool, **further_model_settings: Any) -> Settings:
    policy = {
        "path": str(folder),
        "lora": {"rank": lora_rank},
        "max_model_len": MAX_MODEL_LEN,
        "chat_template": "none",  # This turns the template off, so that a prompt is raw text.
        **further_model_settings,
        "learner": {"compile": compiles},
    }
    return Settings.model_validate({"models": {"policy": policy}, "sync": {"bucket_mb": 0.5}})


async def _train(engine: TransformersEngine | VllmEngine, settings: Settings) -> tuple[Any, Outcome]:
    """Takes RL steps on the engine's own samples, with a sync before each step and after the last.

    Returns the learner, and an outcome that passes if the engine's log-probs stayed close to the learner's throughout.
    """
    device = torch.device("cuda:0" if settings.models["policy"].gpus else "cpu")
    learner = _start_learner(settings, engine.chat.stop_ids, device)
    layout = learner.weight_layout()  # This says which tensors a sync sends, and in which dtype.
    logprobs_before = learner.sequence_logprobs(PROMPT_IDS)
    logprob_gaps = []
    for version in range(STEPS + 1):  # The version of the weights is the number of steps that they have had.
        await _sync_weights(learner, engine, layout, version)
        examples = await _sample_examples(engine, seed=version)
        lr = LR if version < STEPS else 0.0  # The last round only measures the gap after the final sync.
        metrics = learner.trainer.step(Batch("rl", examples, lr))
        logprob_gaps.append(metrics["logprob_gap"])
    logprobs_after = learner.sequence_logprobs(PROMPT_IDS)
    mean_change = fmean(abs(before - after) for before, after in zip(logprobs_before, logprobs_after, strict=True))

    # A learner has a note for each optimised path that it does not use. A note is a fault only if the path failed the
    # learner's start-up check, and such a note has the word "check" in it.
    failed_checks = [note for note in learner.notes() if "check" in note]
    if failed_checks:
        return learner, ("failed", " ".join(failed_checks))
    # The gap must also be well below what training changed, or an engine that got no new weights would pass.
    largest_gap = max(logprob_gaps)
    is_close = largest_gap <= min(MAX_LOGPROB_GAP[layout.dtype], mean_change / 2)
    detail = (
        f"in {layout.dtype} on {device.type}, {STEPS} steps moved log-probs by {mean_change:.2g}, "
        f"and its samples' stayed within {largest_gap:.1g} of the learner's"
    )
    return learner, pass_or_fail(is_close, detail)


def _start_learner(settings: Settings, stop_ids: list[int], device: torch.device) -> Any:
    """Returns a learner that runs in this process, as the only rank of its process group."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    from raylrl.learner.worker import Learner  # DeepSpeed chooses its device when it is imported.

    if not dist.is_initialized():
        os.environ["LOCAL_RANK"] = "0"
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return Learner("policy", settings, stop_ids, device)


async def _sync_weights(learner: Any, engine: TransformersEngine | VllmEngine, layout: Any, version: int) -> None:
    """Gives the engine the learner's weights, as the object-store transport would, and has the engine verify them."""
    await engine.begin_sync(layout)
    # The engine awaits each bucket, as it would await a reference into Ray's object store. `asyncio.sleep(0, result)`
    # makes an awaitable of the bucket's bytes.
    awaitable_buckets = [
        asyncio.sleep(0, result=bucket.cpu().view(torch.uint8).numpy())
        for bucket in learner.gather_buckets(layout, this_worker_sends=True)
    ]
    await engine.receive(version, Delivery(ObjectStoreTransport.name, layout, weights_handle=awaitable_buckets))
    checksums_and_logprobs = learner.weight_probe(PROMPT_IDS)
    await engine.verify(checksums_and_logprobs, max_gap=None)  # None means the default limit for the dtype.


async def _sample_examples(engine: TransformersEngine | VllmEngine, seed: int) -> list[Example]:
    """Returns a group of sampled replies to train on, whose advantages alternate between 1 and -1."""
    completions = await engine.generate(Request(PROMPT_IDS, n=4, sampling=Sampling(max_tokens=12), seed=seed))
    examples = []
    for index, completion in enumerate(completions):
        example = Example(
            ids=np.array(PROMPT_IDS + completion.token_ids),
            prompt_length=len(PROMPT_IDS),
            advantage=1.0 if index % 2 == 0 else -1.0,
            arrays=completion.tokens.numpy_arrays(),  # These have a value for each token, such as its log-prob.
        )
        examples.append(example)
    return examples
