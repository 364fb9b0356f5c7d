"""`raylrl selftest models.policy.path=MODEL`: trains and serves the model's twin, with no weights and no cluster."""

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

from raylrl.actors.transformers.decoding_path import DecodingPath, decoding_error
from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.actors.vllm_engine import VllmEngine
from raylrl.commands.selftest.results import Outcome, Results, outcome
from raylrl.commands.selftest.testbed import why_no_vllm
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.settings import Settings
from raylrl.errors import RunError, SyncError
from raylrl.learner.logprobs import FastPaths, errors_against_plain
from raylrl.models.architecture import Architecture
from raylrl.models.chat import Chat
from raylrl.models.files import base_and_adapter, copy_side_files
from raylrl.models.logits import plain_logprobs
from raylrl.models.miniature import MAX_ERROR, miniature_config, random_model
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import auto_class, empty_model, load_model
from raylrl.records import Batch, Example, Request
from raylrl.sync.messages import Delivery
from raylrl.sync.object_store import ObjectStoreTransport

PROMPT = list(range(20, 44))  # Longer than the twin's window.
STEPS, LR, MAX_LENGTH = 2, 5e-3, 256
MAX_GAP = {"float32": MAX_ERROR, "bfloat16": 0.2}


def check_twin(model: ModelSettings, results: Results, groups: list[str]) -> None:
    folder, chat = base_and_adapter(model, weights=False)[0], Chat("policy", model)
    published = empty_model(folder, with_towers=True)
    features = ", ".join(Architecture.of(published).features) or "plain attention"
    results.add("architecture", "passed", f"{type(published).__name__}, with {features}")
    with tempfile.TemporaryDirectory(prefix="raylrl-twin-") as scratch:
        place = Path(scratch)
        checks: dict[str, Callable[[], Outcome]] = {}
        if "learner" in groups:
            checks["learner"] = partial(_learner, FastPaths.of(published, chat.max_length), place)
        if "transformers" in groups:
            checks["transformers: decoding"] = partial(_decoding, DecodingPath.of(published, chat.max_length), place)
        for engine in (it for it in ("transformers", "vllm") if it in groups):
            train = _train_and_export if engine == "transformers" else _train_with_vllm
            for name, rank in (("all weights", 0), ("LoRA", 8)):
                checks[f"{engine}: {name}"] = partial(train, place, rank, model.learner.compile)
        if results.attempt("twin", partial(write_twin, folder, chat.tokenizer, place)):
            for name, check in checks.items():
                results.attempt(name, check)


def write_twin(folder: Path, tokenizer: Any, destination: Path) -> Outcome:
    twin = random_model(
        miniature_config(AutoConfig.from_pretrained(folder), 64 * math.ceil(max(len(tokenizer), 384) / 64))
    )
    twin.save_pretrained(destination)
    tokenizer.save_pretrained(destination)
    copy_side_files(folder, destination)
    layers = twin.config.get_text_config().num_hidden_layers
    return "passed", f"it has {layers} layers and {twin.num_parameters() / 1e6:.1f}M random parameters"


def _learner(paths: FastPaths, twin: Path) -> Outcome:
    gap, error = errors_against_plain(load_model(twin, torch.float32, attn_implementation="eager"), paths)
    found = f"it {paths}. Its log-probs are off plain transformers' by {gap:.1g}, and its gradient by {error:.1g}"
    return outcome(max(gap, error) <= MAX_ERROR, found)


def _decoding(path: DecodingPath, twin: Path) -> Outcome:
    gap = decoding_error(path, load_model(twin, torch.float32, attn_implementation="eager"))
    return outcome(gap <= MAX_ERROR, f"it {path}. Its log-probs are off plain transformers' by {gap:.1g}")


def _train_and_export(twin: Path, rank: int, compiles: bool) -> Outcome:
    """On a GPU it computes as a run would. On a CPU, fp32 allows the tightest comparison."""
    gpus = min(torch.cuda.device_count(), 1)
    settings = _settings(twin, rank, compiles, engine="transformers", dtype="auto" if gpus else "float32", gpus=gpus)

    async def train() -> tuple[Any, Outcome]:
        await (engine := TransformersEngine("policy", settings, True)).start()
        return await _train(engine, settings)

    with tempfile.TemporaryDirectory() as folder:
        learner, (status, found) = asyncio.run(train())
        learner.export(str(export := Path(folder, "export")), {})
        fault = _export_fault(twin, export, rank, learner.probe(PROMPT), learner.layout().dtype)
    return outcome(status == "passed" and not fault, f"{found}; its export {fault or 'loads whole, and agrees too'}")


@torch.no_grad()
def _export_fault(twin: Path, export: Path, rank: int, expected: list[float], dtype: str) -> str | None:
    source = twin if rank else export
    model, loading = auto_class(AutoConfig.from_pretrained(source)).from_pretrained(
        source, attn_implementation="eager", output_loading_info=True
    )
    if rank:
        from peft import PeftConfig, get_peft_model, get_peft_model_state_dict

        model = get_peft_model(model, PeftConfig.from_pretrained(str(export)))
        loading = model.load_adapter(str(export), "default", torch_device="cpu")._asdict()
        # An adapter also holds each tensor under the name that the text model alone has for it.
        loaded = {_within_the_decoder(name) for name in get_peft_model_state_dict(model)}
        loading["unexpected_keys"] = [
            name for name in loading["unexpected_keys"] if _within_the_decoder(name) not in loaded
        ]
    elif differing := WeightFiles(twin).names ^ WeightFiles(export).names:
        return f"differs from the model's files in {min(differing)}"
    if unmatched := [*loading["missing_keys"], *loading["unexpected_keys"]]:
        return f"does not load whole: {unmatched[0]} is missing or unexpected"
    gap = (plain_logprobs(model.eval(), torch.tensor(PROMPT)) - torch.tensor(expected)).abs()
    gap = gap.max() if dtype == "float32" else gap.mean()  # In bf16, rounding may tip a router's choice for one token.
    return None if gap <= MAX_GAP[dtype] else f"is off by {gap:.1g}"


def _within_the_decoder(tensor_name: str) -> str:
    return tensor_name.rpartition(".layers.")[2]


def _train_with_vllm(twin: Path, rank: int, compiles: bool) -> Outcome:
    if reason := why_no_vllm(torch.cuda.device_count()):
        return "not run", reason
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # vLLM starts once in a process.
        return process.submit(_in_own_process, twin, rank, compiles).result()


def _in_own_process(twin: Path, rank: int, compiles: bool) -> Outcome:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    gpus, architecture = min(torch.cuda.device_count(), 1), Architecture.of(empty_model(twin))
    if rank and architecture.experts and not gpus:
        return "not run", "with LoRA, vLLM runs experts on Triton, which its build for CPUs lacks"
    # fp32 allows the tightest comparison. vLLM has no kernels for it on a GPU, nor for recurrent layers.
    dtype = "bfloat16" if gpus or architecture.recurrent_layers else "float32"
    sizes = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8}
    settings = _settings(
        twin, rank, compiles, engine="vllm", dtype=dtype, gpus=gpus, gpu_memory_utilization=0.1, engine_kwargs=sizes
    )

    async def train() -> Outcome:
        await (engine := VllmEngine("policy", settings, True)).start()
        try:
            return (await _train(engine, settings))[1]
        finally:
            engine.stop()

    try:
        return asyncio.run(train())
    except SyncError as error:
        return "failed", f"it refuses the sync: {error}"
    except RunError as error:  # Its build for CPUs lacks many kernels, which says nothing about a GPU.
        return "failed" if gpus else "not run", textwrap.shorten(str(error), 300)


def _settings(twin: Path, rank: int, compiles: bool, **own: Any) -> Settings:
    policy = {"path": str(twin), "lora": {"rank": rank}, "max_model_len": MAX_LENGTH, "chat_template": "none"}
    policy |= own | {"learner": {"compile": compiles}}
    return Settings.model_validate({"models": {"policy": policy}, "sync": {"bucket_mb": 0.5}})


async def _train(engine: TransformersEngine | VllmEngine, settings: Settings) -> tuple[Any, Outcome]:
    """RL steps on the engine's own samples, with a sync before each and after the last. Returns the learner too."""
    device = torch.device("cuda:0" if settings.models["policy"].gpus else "cpu")
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    from raylrl.learner.worker import Learner  # DeepSpeed chooses its device when it is imported.

    if not dist.is_initialized():
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group(
            dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
        )
    learner = Learner("policy", settings, engine.chat.stop_ids, device)
    layout, before, gaps = learner.layout(), learner.probe(PROMPT), []
    for version in range(STEPS + 1):
        await engine.begin_sync(layout)
        flats = [
            asyncio.sleep(0, it.cpu().view(torch.uint8).numpy()) for it in learner.buckets(layout, are_wanted=True)
        ]
        await engine.receive(version, Delivery(ObjectStoreTransport.name, layout, ticket=flats))
        await engine.verify(learner.weight_probe(PROMPT), None)
        replies = await engine.generate(Request(PROMPT, 4, Sampling(max_tokens=12), seed=version))
        examples = [
            Example(np.array(PROMPT + it.token_ids), len(PROMPT), (-1.0) ** n, it.tokens.numpy_arrays())
            for n, it in enumerate(replies)
        ]
        gaps.append(learner.trainer.step(Batch("rl", examples, LR * (version < STEPS)))["logprob_gap"])
    moved = fmean(abs(old - new) for old, new in zip(before, learner.probe(PROMPT), strict=True))
    found = (
        f"{STEPS} steps moved log-probs by {moved:.2g}, and its samples' stayed within {max(gaps):.1g} of the learner's"
    )
    if faults := [it for it in learner.notes() if "check" in it]:
        return learner, outcome(False, " ".join(faults))
    is_close = max(gaps) <= min(MAX_GAP[layout.dtype], moved / 2)
    return learner, outcome(is_close, f"in {layout.dtype} on {device.type}, {found}")
