"""A transformers model as an engine: the default without a GPU."""

import asyncio
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raylrl.actors.cpu import CPU_KV_CACHE_BYTES, release_freed_memory
from raylrl.actors.engine import Engine
from raylrl.actors.model_thread import ModelThread
from raylrl.actors.stop_strings import StopStrings
from raylrl.actors.transformers.decoder import Patterns, Stream
from raylrl.actors.transformers.decoding_path import DecodingPath
from raylrl.actors.transformers.prefix_cache import PrefixCache
from raylrl.models.architecture import Architecture
from raylrl.models.gpu_allocator import prepare_allocator
from raylrl.models.logits import plain_logprobs
from raylrl.models.offload import Offload, copy_mapped_weights, tensors_of
from raylrl.models.quantization import quantize_in_place
from raylrl.models.weights import choose_trained, load_model, trained_tensors, without_towers
from raylrl.records import Completion, Request, derive_seed
from raylrl.sync.layout import WeightProbe
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.tensors import checksum
from raylrl.sync.transport import EngineProcess, NamedTensors

GATHER_S = 0.03  # A step's requests arrive within moments of each other, and are cheaper to prefill together.


@dataclass(eq=False)
class _Group:
    streams: list[Stream]
    done: asyncio.Future[None]


class TransformersEngine(Engine):
    """One thread does all work on the model, so new weights arrive between two tokens."""

    async def start(self) -> None:
        prepare_allocator(torch.device(self.device), self.settings.max_gpu_memory_gb)
        model = without_towers(load_model(self.folder, self.dtype))
        path = DecodingPath.of(model, self.chat.max_length)
        prefixes = PrefixCache(self._max_cached_tokens(Architecture.of(model)))
        if self.is_trained:
            choose_trained(model, self.settings)
        if self.settings.quantization == "int4":
            quantize_in_place(model, self.device)
        self._decoder, self._packed = path.prepare(model.to(self.device).eval(), self.chat.stop_ids, prefixes)
        self._weights = trained_tensors(model)
        self._patterns = Patterns(self.chat.tokenizer, len(model.get_input_embeddings().weight), self.chat.stop_ids)
        # Rounding depends on what else is in the batch. With room for one stream, each group runs alone.
        self._max_streams = 1 if self.is_deterministic else self.settings.sequences_at_once
        self._thread = ModelThread(model, self.threads)
        self._waiting: deque[_Group] = deque()
        # The model's device has an index, under which NCCL keeps its connection, and `self.device` has none.
        self._process = EngineProcess(rank=0, device=model.device)
        self._offload, self._may_decode = Offload(model.device), asyncio.Event()
        self._may_decode.set()
        self._interrupted: list[Stream] = []
        self._loop: asyncio.Task[None] | None = None

    def _max_cached_tokens(self, architecture: Architecture) -> int:
        """The memory plan counts a full batch for the prefix cache, beside the one that is being decoded."""
        if self.is_deterministic:  # Rounding depends on how much of a prompt happens to be cached.
            return 0
        tokens = self.settings.sequences_at_once * self.chat.max_length
        token_bytes = sum(2 * it.key_heads * it.head_dim for it in architecture.attention) * self.dtype.itemsize
        # A frozen model fills all the room that it has, and no plan fits the roles to a host's memory.
        return min(tokens, CPU_KV_CACHE_BYTES // token_bytes) if self.device == "cpu" and token_bytes else tokens

    async def _ping(self) -> None:
        await self._thread.respond()

    async def _generate(self, request: Request) -> list[Completion]:
        streams = [Stream(request, random.Random(derive_seed(request.seed, index))) for index in range(request.n)]
        for stream in streams:
            stream.matcher = self._patterns.matcher(request.pattern) if request.pattern else None
            stream.stop_strings = StopStrings(request.stop, self.chat.decode) if request.stop else None
        group = _Group(streams, asyncio.get_running_loop().create_future())
        self._waiting.append(group)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._decode())
        try:
            await group.done
        except asyncio.CancelledError:  # The decoder drops finished streams at its next token.
            for stream in streams:
                stream.completion.finish_reason = "abort"
            if group in self._waiting:
                self._waiting.remove(group)
            raise
        return [stream.completion for stream in streams]

    async def _decode(self) -> None:
        await asyncio.sleep(GATHER_S)
        active: list[_Group] = []
        while active or self._waiting:
            if not active:
                await self._serving.wait()
            while not self._may_decode.is_set():
                await self._may_decode.wait()
            resumed, self._interrupted = [[it] for it in self._interrupted if not it.is_finished], []
            admitted = self._take_waiting() if self._serving.is_set() and not resumed else []
            active += admitted
            try:
                if groups := resumed or [group.streams for group in admitted]:
                    await self._thread.run(self._decoder.admit, groups)
                await self._thread.run(self._decoder.step)
            except Exception as error:  # The batch is lost; its callers hear why.
                self._decoder.clear()
                for group in active:
                    if not group.done.done():
                        group.done.set_exception(error)
            for group in active:
                if not group.done.done() and all(stream.is_finished for stream in group.streams):
                    group.done.set_result(None)
            active = [group for group in active if not group.done.done()]
            if not active:
                self._decoder.clear()  # It still holds any streams that were cancelled during this token.
        release_freed_memory()

    def _take_waiting(self) -> list[_Group]:
        running = len(self._decoder.running)
        if running > self._max_streams // 2:  # Admitting copies the cache, so it waits for room worth the copy.
            return []
        taken: list[_Group] = []
        while self._waiting and (not running or running + len(self._waiting[0].streams) <= self._max_streams):
            taken.append(self._waiting.popleft())
            running += len(taken[-1].streams)
        return taken

    async def logprobs(self, ids: list[int]) -> list[float]:
        return await self._thread.run(self._logprobs, ids)

    @torch.inference_mode()
    def _logprobs(self, ids: list[int]) -> list[float]:
        return plain_logprobs(self._decoder.model, torch.tensor(ids, device=self.device)).tolist()

    async def _stale_tensors(self, expected: WeightProbe) -> list[str]:
        return await self._thread.run(
            lambda: [it for it, own in self._held() if checksum(own) != expected.checksums[it]]
        )

    def _held(self) -> Iterator[tuple[str, Tensor]]:
        """Every copy of each trained tensor."""
        yield from ((name, it.to(self.dtype)) for name, it in self._weights.items())  # transformers keeps some in fp32.
        yield from (
            (name, it.weight.to_dense().to(self.dtype)) for name, it in self._packed.items() if name in self._expected
        )

    async def run_transport(self, call: TransportCall) -> list[Any]:
        return [await self._thread.run(self.transports.run, call, self._process)]

    async def _release(self) -> None:
        self._may_decode.clear()
        await self._thread.run(self._move_out)

    def _move_out(self) -> None:
        self._interrupted += self._decoder.running
        self._decoder.clear()
        self._decoder.forget_prefixes()
        for linear in self._packed.values():  # In oneDNN's layout, a weight has no storage that could be emptied.
            linear.weight = linear.weight.to_dense()
            self._offload.move_out([linear.weight])
        copy_mapped_weights(self._decoder.model)
        self._offload.move_out(tensors_of(self._decoder.model))
        release_freed_memory()

    async def _restore_weights(self) -> None:
        await self._thread.run(self._move_back)

    def _move_back(self) -> None:
        self._offload.move_back()
        for linear in self._packed.values():
            linear.load(linear.weight)

    async def _resume(self) -> None:
        self._may_decode.set()

    async def _load(self, version: int, weights: NamedTensors | Delivery) -> None:
        if isinstance(weights, Delivery):
            weights = self.transports.receive(weights, self._process)
        await self._thread.run(self._copy_in, version, weights)

    def _copy_in(self, version: int, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._decoder.forget_prefixes()
        for name, tensor in tensors:
            if name in self._packed:
                self._packed[name].load(tensor)
            if name in self._weights or name not in self._packed:  # A tied embedding is in both.
                self._weights[name].data.copy_(tensor)
        self._decoder.version = version
