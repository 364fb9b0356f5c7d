"""How vLLM is configured for one engine: its environment variables, and the arguments of its `AsyncEngineArgs`.

The user's own variables take precedence over these, and `models.NAME.engine_kwargs` is merged over these arguments.
"""

import os
from typing import Any

import torch

from raylrl.actors.cpu import CPU_KV_CACHE_BYTES
from raylrl.actors.engine import Engine
from raylrl.models.merge import int4_folder
from raylrl.models.offload import EXACT_PINNED_SIZES

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's choices for max_lora_rank.
ADAPTERS_AT_ONCE = 2  # So that replies in flight under the last adapter do not hold up those under the new one.
MAX_ADAPTERS = 1024  # So that vLLM never evicts an adapter and looks for its folder again. We remove the unused ones.
NO_DEADLINE_S = 7 * 86_400
AMPERE_OR_ADA = 8  # The major number of their CUDA compute capability.


def set_vllm_environment(engine: Engine) -> None:
    """Sets the environment variables that vLLM reads. Call it before vLLM is imported."""
    # vLLM forks by default, which neither Ray's threads nor CUDA survive.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(NO_DEADLINE_S))  # timeouts.start_s takes its place.
    if engine.device == "cuda":
        if engine.is_deterministic:
            os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")
        if engine.takes_turns:  # The weights sleep in pinned host memory, whose sizes torch would otherwise round up.
            os.environ.setdefault("PYTORCH_ALLOC_CONF", EXACT_PINNED_SIZES)
    else:
        os.environ["OMP_NUM_THREADS"] = str(engine.threads)  # This one is always ours, as we share out the cores.
        # So vLLM need not bind its threads to cores, nor start a further process to do that.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def vllm_arguments(engine: Engine) -> dict[str, Any]:
    """Returns the keyword arguments of `AsyncEngineArgs` for the engine's model, device and settings."""
    settings = engine.settings
    model_folder = int4_folder(settings) if settings.quantization == "int4" else engine.folder
    arguments: dict[str, Any] = {
        "model": str(model_folder),
        "dtype": str(engine.dtype).removeprefix("torch."),
        "max_model_len": engine.chat.max_length,
        "tensor_parallel_size": settings.tensor_parallel,
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",  # The raw log-probs would ignore the temperature.
        "generation_config": "vllm",  # This keeps vLLM from using the checkpoint's sampling defaults.
        "disable_log_stats": True,
        "worker_extension_cls": "raylrl.actors.vllm_worker.WorkerExtension",
        "hf_overrides": _config_overrides(engine),
    }
    is_multimodal = engine.config.get_text_config() is not engine.config
    if is_multimodal:
        arguments["language_model_only"] = True  # vLLM then loads no vision tower.
    if settings.tensor_parallel > 1:
        arguments["distributed_executor_backend"] = "mp"  # The engine's actor already holds the GPUs.

    if engine.device == "cuda":
        arguments["gpu_memory_utilization"] = settings.gpu_memory_utilization
        if engine.takes_turns:
            arguments["enable_sleep_mode"] = True
    else:
        arguments |= _cpu_arguments(engine)
    if engine.is_deterministic:
        arguments["enable_prefix_caching"] = False  # Rounding depends on how much of a prompt is cached.
    if engine.lora_config:
        arguments |= _lora_arguments(engine)
    return arguments


def _cpu_arguments(engine: Engine) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": CPU_KV_CACHE_BYTES,
        # After a part of a seeded request's prompt, vLLM rewinds its generator, and a CPU's cannot be rewound.
        "enable_chunked_prefill": False,
    }
    if engine.architecture.recurrent_layers:  # vLLM caches their state only between the chunks of a prefill.
        arguments["enable_prefix_caching"] = False
    if engine.is_deterministic:  # vLLM has no batch invariance on a CPU, so rounding depends on the batch.
        arguments["max_num_seqs"] = 1
    return arguments


def _lora_arguments(engine: Engine) -> dict[str, Any]:
    rank = engine.settings.lora.rank
    large_enough_ranks = [choice for choice in LORA_RANKS if choice >= rank]
    arguments: dict[str, Any] = {
        "enable_lora": True,
        "max_lora_rank": min(large_enough_ranks, default=rank),
        "max_loras": ADAPTERS_AT_ONCE,
        "max_cpu_loras": MAX_ADAPTERS,
    }
    # vLLM makes room for an adapter on every layer that could have one, which takes gigabytes for a mixture's experts.
    # Other models get no such list, as vLLM renames some of their layers and would not find those among our targets.
    if engine.architecture.experts:
        module_names = {path.rpartition(".")[2] for path in engine.lora_config.target_modules}
        arguments["lora_target_modules"] = sorted(module_names)
    return arguments


def _config_overrides(engine: Engine) -> dict[str, Any]:
    """Returns what vLLM must change in the model's config."""
    overrides: dict[str, Any] = {}
    # For a context that YaRN stretches, vLLM expects `max_position_embeddings` to be the stretched length.
    text_config = engine.config.get_text_config()
    stated_length = getattr(text_config, "max_position_embeddings", None)
    if stated_length and engine.chat.max_length > stated_length:
        stretched = {"max_position_embeddings": engine.chat.max_length}
        overrides = stretched if text_config is engine.config else {"text_config": stretched}

    # A trained model's head is computed in fp32, as the learner computes it. But on Ampere and Ada, vLLM has no fp32
    # head whose rounding is independent of the batch, so a deterministic run does without.
    needs_batch_invariance = engine.is_deterministic and engine.device == "cuda"
    fp32_head_would_vary = needs_batch_invariance and torch.cuda.get_device_capability()[0] == AMPERE_OR_ADA
    if engine.is_trained and not fp32_head_would_vary:
        overrides["head_dtype"] = "float32"
    return overrides
