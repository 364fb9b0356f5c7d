"""vLLM's AsyncLLM as an engine."""

import asyncio
import json
import os
import re
import socket
import tempfile
import uuid
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from raylrl.actors.cpu import CPU_KV_CACHE_BYTES
from raylrl.actors.engine import POLL_S, Engine
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.config.overrides import merge
from raylrl.errors import ModelFailure, RunError, SyncError, UsageError
from raylrl.models.architecture import Architecture
from raylrl.models.merge import int4_folder
from raylrl.models.offload import EXACT_PINNED_SIZES
from raylrl.models.weights import empty_model
from raylrl.records import SAMPLER_LOGPROBS, Completion, Request, TokenSequence
from raylrl.sync.layout import Checksums, WeightProbe, some_of
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.routes import choose_transport
from raylrl.sync.tensors import checksum
from raylrl.sync.transport import NamedTensors

SEPARATOR = "\x1e"
EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(Error|Exception)\b.*", re.MULTILINE)
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's choices for max_lora_rank.
NO_DEADLINE_S = 7 * 86_400
NCCL_THAT_UNPINS = (2, 29, 7)
MAX_ADAPTERS = 1024  # So that vLLM never evicts one and looks for its folder again. We remove the unused ones.


class ErrorLog:
    """Tells why vLLM did not start. Its core and its workers are processes of their own, which only log the cause.

    Make this before vLLM is imported. Those processes then write their errors here too, beside Ray's logs.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="raylrl-vllm-")
        self._file, config = Path(self._folder.name, "errors.log"), Path(self._folder.name, "logging.json")
        self._file.touch()
        to_file = {"class": "logging.FileHandler", "filename": str(self._file), "level": "ERROR", "formatter": "bare"}
        to_ray = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout", "formatter": "dated"}
        level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
        settings = {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {
                "bare": {"format": f"{SEPARATOR}%(message)s"},
                "dated": {"format": "%(processName)s %(levelname)s %(asctime)s %(name)s: %(message)s"},
            },
            "handlers": {"file": to_file, "ray": to_ray},
            "loggers": {"vllm": {"handlers": ["file", "ray"], "level": level, "propagate": False}},
        }
        config.write_text(json.dumps(settings))
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(config))

    def cause(self) -> str | None:
        """The exception of the first process that failed to start. The others fail only because it did."""
        for record in self._file.read_text(errors="replace").split(SEPARATOR):
            if "failed to start" in record.partition("\n")[0] and (found := list(EXCEPTION.finditer(record))):
                return record[found[-1].start() :].strip()
        return None


class VllmEngine(Engine):
    async def start(self) -> None:
        if self.lora_config:
            self._check_adapter()
        # vLLM forks by default, which neither Ray's threads nor CUDA survive.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if self.device == "cuda" and self.is_deterministic:
            os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")
            model, shared_cards = self.settings, self.settings.learner.workers if self.takes_turns else 0
            uses_nccl = choose_transport(model, is_on_learner_gpu=False).uses_nccl
            may_broadcast = uses_nccl and model.max_replicas * model.tensor_parallel > shared_cards
            if self.is_trained and may_broadcast and torch.cuda.nccl.version() < NCCL_THAT_UNPINS:
                raise UsageError("With deterministic=true, vLLM needs NCCL 2.29.7 or later, or a sync would hang.")
        if self.device == "cuda" and self.takes_turns:
            os.environ.setdefault("PYTORCH_ALLOC_CONF", EXACT_PINNED_SIZES)
        if self.device == "cpu":
            os.environ["OMP_NUM_THREADS"] = str(self.threads)
            # We share out the threads, so vLLM need not bind them, nor start a further process to do so.
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(NO_DEADLINE_S))  # timeouts.start_s takes its place.
        self._errors = ErrorLog()
        try:
            from vllm import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM

            from raylrl.actors.vllm_load import LoadLogger
        except ModuleNotFoundError as error:
            raise UsageError(
                f"vLLM is not installed ({error}). Install raylrl[gpu], "
                f"or set models.{self.chat.name}.engine=transformers."
            ) from None
        try:
            arguments = AsyncEngineArgs(**merge(self._arguments(), self.settings.engine_kwargs))
        except TypeError as error:
            raise UsageError(f"vLLM refuses models.{self.chat.name}.engine_kwargs: {error}") from None
        self._load_logger = LoadLogger()
        try:
            self._llm = AsyncLLM.from_engine_args(arguments, stat_loggers=[lambda *_: self._load_logger])
        except Exception as error:
            cause = self._errors.cause() or f"{type(error).__name__}: {error}"
            raise RunError(f"vLLM cannot start models.{self.chat.name}, on {socket.gethostname()}. {cause}") from None
        if self.device == "cuda" and self.settings.max_gpu_memory_gb:
            await self._llm.collective_rpc("raylrl_limit_memory", args=(self.settings.max_gpu_memory_gb,))
        self._loads = 0  # Not the version, which is 0 both before and after a warm-up.
        self._adapters: dict[int, Any] = {}
        self._in_flight: Counter[int] = Counter()
        self._sent: Checksums = {}
        self._held = await self._shard_checksums() if self.is_trained and not self.lora_config else {}

    def stop(self) -> None:
        """Ends vLLM's own processes. Under Ray, they end with the actor."""
        self._llm.shutdown()

    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture.of(empty_model(self.folder))

    def _check_adapter(self) -> None:
        key, targets = f"models.{self.chat.name}", self.lora_config.target_modules
        folded = self._architecture.folded
        adapted = [it for it in folded if it in targets or it.rpartition(".")[2] in targets]
        if unserved := [*(self.lora_config.target_parameters or ()), *adapted]:
            raise UsageError(
                f"vLLM cannot sample with an adapter on {min(unserved)}. "
                f"Unset {key}.lora.targets and {key}.train_routers, or set {key}.engine=transformers."
            )

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "model": str(int4_folder(self.settings) if self.settings.quantization == "int4" else self.folder),
            "dtype": str(self.dtype).removeprefix("torch."),
            "max_model_len": self.chat.max_length,
            "tensor_parallel_size": self.settings.tensor_parallel,
            "enable_prefix_caching": True,
            "logprobs_mode": "processed_logprobs",  # The raw ones would ignore the temperature.
            "generation_config": "vllm",  # Not the checkpoint's sampling defaults.
            "disable_log_stats": True,
            "worker_extension_cls": "raylrl.actors.vllm_worker.WorkerExtension",
        }
        if self.config.get_text_config() is not self.config:
            arguments["language_model_only"] = True  # It then loads no vision tower.
        if self.settings.tensor_parallel > 1:
            arguments["distributed_executor_backend"] = "mp"  # This actor already holds the GPUs.
        if self.device == "cuda":
            arguments["gpu_memory_utilization"] = self.settings.gpu_memory_utilization
            arguments |= {"enable_sleep_mode": True} if self.takes_turns else {}
        else:
            arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_KV_CACHE_BYTES}
            # After part of a seeded request's prompt, vLLM rewinds its generator, and a CPU's cannot be rewound.
            arguments["enable_chunked_prefill"] = False
            if self._architecture.recurrent_layers:  # Their state is cached only between chunks.
                arguments["enable_prefix_caching"] = False
        if self.is_deterministic:  # Rounding depends on what is cached, and without batch invariance on the batch.
            arguments |= {"enable_prefix_caching": False} | ({"max_num_seqs": 1} if self.device == "cpu" else {})
        # On Ampere and Ada, vLLM has no fp32 head whose rounding is independent of the batch.
        would_vary = self.is_deterministic and self.device == "cuda" and torch.cuda.get_device_capability()[0] == 8
        arguments["hf_overrides"] = self._stretched_context()
        if self.is_trained and not would_vary:
            arguments["hf_overrides"]["head_dtype"] = "float32"  # As the learner computes it.
        if self.lora_config:
            rank = next((it for it in LORA_RANKS if it >= self.settings.lora.rank), self.settings.lora.rank)
            # Two slots, so that replies in flight under the last adapter do not hold up new ones.
            arguments |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 2, "max_cpu_loras": MAX_ADAPTERS}
        # vLLM makes room for an adapter on every layer that could have one, which is gigabytes for a mixture's experts.
        # Other models are left so, as vLLM renames some of their layers and would not find those among our targets.
        if self.lora_config and self._architecture.experts:
            targets = {module.rpartition(".")[2] for module in self.lora_config.target_modules}
            arguments["lora_target_modules"] = sorted(targets)
        return arguments

    def _stretched_context(self) -> dict[str, Any]:
        """What to change in the config, as vLLM expects `max_position_embeddings` to include YaRN's factor."""
        text_config = self.config.get_text_config()
        stated = getattr(text_config, "max_position_embeddings", None)
        if not stated or self.chat.max_length <= stated:
            return {}
        change = {"max_position_embeddings": self.chat.max_length}
        return change if text_config is self.config else {"text_config": change}

    async def _ping(self) -> None:
        await self._llm.check_health()
        await self._llm.is_sleeping()  # Its core answers between two steps.

    def _reported_load(self) -> float:
        return self._load_logger.load

    async def _generate(self, request: Request) -> list[Completion]:
        if not request.sampling.temperature:  # Greedy samples are all the same.
            completion = await self._complete(request, request.seed)
            return [completion] + [replace(completion, cached_tokens=len(request.prompt_ids))] * (request.n - 1)
        # vLLM would split the request in just this way, but then report the cached tokens of only one sample.
        return await gather_or_cancel(self._complete(request, request.seed + index) for index in range(request.n))

    async def _complete(self, request: Request, seed: int) -> Completion:
        from vllm.sampling_params import StructuredOutputsParams

        version = self.version
        output = await self._run(
            request.prompt_ids,
            seed=seed,
            logprobs=0,
            stop_token_ids=list(self.chat.stop_ids),
            stop=list(request.stop),
            detokenize=bool(request.stop),  # vLLM needs the text only to look for those.
            structured_outputs=StructuredOutputsParams(regex=request.pattern) if request.pattern else None,
            **request.sampling.model_dump(),
        )
        (choice,) = output.outputs
        if choice.finish_reason not in ("stop", "length"):
            cause = "its pattern may not have compiled in time" if request.pattern else "its engine's log says why"
            raise ModelFailure(f'vLLM ended a request to {self.chat.name} with "{choice.finish_reason}": {cause}')
        # For a greedy token, vLLM gives the log-prob that it would have had at temperature 1.
        logprobs = _of_own_tokens(choice.logprobs) if request.sampling.temperature else [0.0] * len(choice.token_ids)
        start_by_version = self._version_starts(choice, version)
        tokens = TokenSequence(
            ids=list(choice.token_ids),
            arrays={SAMPLER_LOGPROBS: logprobs},
            versions=list(start_by_version),
            version_starts=list(start_by_version.values()),
        )
        return Completion(choice.finish_reason, tokens, cached_tokens=output.num_cached_tokens)

    def _version_starts(self, choice: Any, first_version: int) -> dict[int, int]:
        """The first token of each version, oldest first."""
        spans = [] if self.lora_config else choice.weight_versions or []  # A request keeps the adapter it began with.
        starts = {int(span.version): span.start for span in reversed(spans) if span.version.isdigit()}
        return dict(sorted(starts.items())) or {first_version: 0}

    async def logprobs(self, ids: list[int]) -> list[float]:
        output = await self._run(ids, max_tokens=1, prompt_logprobs=0)
        return _of_own_tokens(output.prompt_logprobs)

    async def _stale_tensors(self, expected: WeightProbe) -> list[str]:
        """vLLM shards, fuses and pads its tensors, so each must only have changed if the learner's has."""
        if self.lora_config:
            is_loaded = self._loads in await self._llm.list_loras()
            return [name for name, it in expected.checksums.items() if not is_loaded or self._sent.get(name) != it]
        sent_before, held_before = self._sent or expected.initial_checksums, self._held
        self._sent, self._held = expected.checksums, await self._shard_checksums()
        changed = {_short_name(name) for name, it in self._sent.items() if it != sent_before.get(name)}
        changed |= {_short_name(alias) for alias, name in self.tied_names.items() if _short_name(name) in changed}
        return [name for name, it in self._held.items() if _short_name(name) in changed and it == held_before.get(name)]

    async def _shard_checksums(self) -> Checksums:
        by_worker = await self._llm.collective_rpc("raylrl_checksums")
        return {name: hash(tuple(it.get(name, 0) for it in by_worker)) for name in by_worker[0]}

    async def _run(self, prompt_ids: list[int], detokenize: bool = False, **parameters: Any) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        load = self._loads
        # The salt keeps one load's cached prefixes from another's requests, with no reset that could be refused.
        prompt = {"prompt_token_ids": prompt_ids, "cache_salt": f"load-{load}"}
        parameters |= {"detokenize": detokenize, "flat_logprobs": True, "output_kind": RequestOutputKind.FINAL_ONLY}
        sampling = SamplingParams(**parameters)
        self._in_flight[load] += 1
        try:
            stream = self._llm.generate(prompt, sampling, uuid.uuid4().hex, lora_request=self._adapters.get(load))
            return [output async for output in stream][-1]
        finally:
            self._in_flight -= Counter([load])

    async def run_transport(self, call: TransportCall) -> list[Any]:
        call_parts = (call.transport, call.method, call.arguments, call.keywords)
        return list(await self._llm.collective_rpc("raylrl_run_transport", args=call_parts))

    async def _release(self) -> None:
        # Level 2 would discard the weights, and a judge's turn is followed by no sync that would bring them back.
        await self._unless_core_dies(self._llm.sleep(level=1, mode="keep"))

    async def _restore_weights(self) -> None:
        await self._unless_core_dies(self._llm.wake_up(["weights"]))

    async def _resume(self) -> None:
        await self._unless_core_dies(self._llm.wake_up(["kv_cache"]))

    async def _unless_core_dies(self, work: Awaitable[Any]) -> None:
        """vLLM would leave the call unanswered for ever. After a `RunError`, the pool replaces this engine."""
        call = asyncio.ensure_future(work)
        try:
            while not (call.done() or self._llm.errored):
                await asyncio.wait([call], timeout=POLL_S)
            if self._llm.errored:
                raise RunError(f"vLLM's core for {self.chat.name} has died. Check its node for lack of memory.")
            call.result()
        finally:
            call.cancel()

    async def _load(self, version: int, weights: NamedTensors | Delivery) -> None:
        self._loads += 1
        if self.lora_config:
            assert not isinstance(weights, Delivery)
            await self._add_adapter(weights)
            return
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        if isinstance(weights, Delivery):
            delivery_parts = (weights.transport, weights.layout.dtype, weights.layout.buckets, weights.ticket)
            await self._llm.collective_rpc("raylrl_receive", args=delivery_parts)
        else:  # vLLM's workers are no Ray workers, and cannot read the object store.
            with tempfile.TemporaryDirectory(prefix="raylrl-weights-") as folder:
                file = Path(folder) / "model.safetensors"
                order = _save(weights, file)
                await self._llm.collective_rpc("raylrl_load", args=(str(file), order))
        await self._llm.update_weight_version(str(version))
        if self._awake.is_set():  # Otherwise it has no cache yet, and resumes as it gets one.
            await self._llm.resume_generation()

    async def _add_adapter(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        from vllm.lora.request import LoRARequest

        for unused in [it for it in self._adapters if not self._in_flight[it]]:
            await self._llm.remove_lora(self._adapters.pop(unused).lora_int_id)
        with tempfile.TemporaryDirectory(prefix="raylrl-adapter-") as folder:
            self.lora_config.save_pretrained(folder)
            adapter = dict(tensors)
            _save(adapter.items(), Path(folder) / "adapter_model.safetensors")
            self._adapters[self._loads] = LoRARequest(f"load-{self._loads}", self._loads, folder)
            await self._llm.add_lora(self._adapters[self._loads])
        unapplied, *_ = await self._llm.collective_rpc("raylrl_unapplied_adapters", args=(self._loads,))
        if unapplied:
            raise SyncError(f"vLLM would not apply the adapter on {some_of(unapplied)}")
        self._sent = {name: checksum(tensor) for name, tensor in adapter.items()}


def _short_name(name: str) -> str:
    """What vLLM's name of a tensor and transformers' have in common: its layer, its module, and its own name."""
    layer = re.search(r"\.\d+\.", name)
    return name[layer.start() :] if layer else ".".join(name.split(".")[-2:])


def _of_own_tokens(flat: Any) -> list[float]:
    """From vLLM's flat log-probs, where each place's own token comes first. A prompt's first place has none."""
    return [
        flat.logprobs[start] for start, end in zip(flat.start_indices, flat.end_indices, strict=True) if start < end
    ]


def _save(tensors: Iterable[tuple[str, Tensor]], file: Path) -> list[str]:
    separate = {name: tensor.clone() for name, tensor in tensors}
    save_file(separate, file)
    return list(separate)
