"""The base class of the inference engines. An engine samples from a model, taking token ids and giving token ids.

The engine of a trained model also takes new weights from the model's trainer, which is called its *learner*. That is a
*weight sync*, and a *transport* is one way of carrying the weights, such as NCCL or Ray's object store. After a sync,
the engine serves no request until it has verified that its weights are the learner's.

In a colocated run, the engine and the learner take turns on the same GPUs. The engine *sleeps* outside its turn, with
its weights in host memory. `SleepableService` provides that, and the event `_awake`. It wakes in two stages: first
the weights come back, and then the KV cache.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from statistics import fmean
from typing import Any, TypeVar

from transformers import AutoConfig

from raylrl.actors.cpu import cpu_threads_per_process
from raylrl.actors.sleep import SleepableService
from raylrl.actors.stop_strings import StopStrings
from raylrl.config.settings import Settings
from raylrl.errors import SyncError
from raylrl.models.architecture import Architecture
from raylrl.models.chat import Chat
from raylrl.models.merge import merged_model_folder
from raylrl.models.weights import (
    Shapes,
    compute_dtype,
    meta_device_model,
    set_trainable_parameters,
    tied_tensor_aliases,
    trained_shapes,
)
from raylrl.records import Completion, Health, Request
from raylrl.sync.layout import MAX_LOGPROB_GAP_BY_DTYPE, WeightLayout, WeightProbe, list_first_few
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.routes import LocalTransports
from raylrl.sync.transport import NamedTensors

T = TypeVar("T")
POLL_S = 0.02
# The log-prob given to a token that is outside the model's vocabulary. It is far below the log-prob of any token in
# use, but finite, because advantages are computed from it.
UNKNOWN_TOKEN_LOGPROB = -30.0


class Engine(SleepableService):
    """What every engine does alike.

    To add an engine, implement the abstract methods here and in `SleepableService`. Then register:

    - its import path in `ENGINE_CLASSES` of `raylrl.rollout.model_pools`;
    - its name in the setting `engine` and in `SEQUENCES_AT_ONCE` of `raylrl.config.hosted_model`. Then
      regenerate docs/settings.md.

    When raylrl plans GPU memory, it treats a new engine like the transformers engine, and refuses `tensor_parallel`.
    A weight sync calls `begin_sync`, `receive` and `verify`, and a transport may call `run_transport` before `receive`.
    """

    def __init__(self, name: str, settings: Settings, is_trained: bool) -> None:
        """`name` is the model's name in `settings.models`. The model is loaded later, by `start`."""
        super().__init__()
        self.settings = settings.models[name]
        """The settings of this one model."""
        self.is_trained = is_trained
        self.is_deterministic = settings.deterministic
        self.takes_turns = settings.is_colocated(name)
        """Whether the engine is colocated with a learner, and so sleeps while the learner has the GPUs."""
        self.device = "cuda" if self.settings.gpus else "cpu"
        self.dtype = compute_dtype(self.settings.dtype, self.device)
        self.folder = merged_model_folder(self.settings)
        """The local folder with the model's files. Any starting adapter is merged into a cached copy of the weights."""
        self.chat = Chat(name, self.settings)
        """The model's tokenizer, stop tokens and context length."""
        process_count = self.settings.min_replicas * self.settings.tensor_parallel
        self.cpu_threads = cpu_threads_per_process(settings, name, process_count)
        self.version = 0
        """The version of the present weights, which is the number of RL steps that they have been trained for."""
        self.lora_config: Any = None
        """Under LoRA, the PEFT config of the adapter that `_load_weights` gets."""
        self.sync_name_by_tied_name: dict[str, str] = {}
        """For a tensor that has two names, such as a tied head, maps its other name to the name in a sync."""
        self.transports = LocalTransports()
        """This process's instance of each transport."""
        self._trained_shapes: Shapes = {}  # The shape of each tensor that a sync must bring, by name.
        self._serving = asyncio.Event()  # Cleared from the start of a sync until the weights are verified.
        self._requests_running = 0
        if is_trained:
            self._find_trained_tensors()
        else:
            self._serving.set()

    @cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def architecture(self) -> Architecture:
        """The kinds of layer that the model has, which are found without loading its weights."""
        return Architecture.of(meta_device_model(self.folder))

    def _find_trained_tensors(self) -> None:
        """Works out the trained tensors' names and shapes from the config, so that each sync can be checked."""
        model = meta_device_model(self.folder)  # It has the model's structure, and no weights.
        # This freezes what is not trained, and adds any LoRA adapter.
        self.lora_config = set_trainable_parameters(model, self.settings)
        self._trained_shapes = trained_shapes(model)
        self.sync_name_by_tied_name = tied_tensor_aliases(model)

    # Requests

    async def generate(self, request: Request) -> list[Completion]:
        """Returns `request.n` completions. It waits until the engine is awake and has verified weights."""
        completions = await self._run_when_serving(partial(self._generate, request))
        if not request.stop:
            return completions
        stop_strings = StopStrings(request.stop, self.chat.decode)
        return [stop_strings.cut_after_first(completion) for completion in completions]

    async def prompt_logprobs(self, ids: list[int]) -> list[float]:
        """Returns the log-prob of each token of `ids` after the first. It waits as `generate` does.

        The ids may have been sampled by another model with the same tokenizer, whose embedding is padded to a larger
        size. An id from that padding stands for no text. So it is left out of this model's input, and gets
        `UNKNOWN_TOKEN_LOGPROB`. The first id is never such an id, as it comes from a prompt's text.
        """
        vocabulary_size = self.config.get_text_config().vocab_size
        known_ids = [token for token in ids if token < vocabulary_size]
        known_logprobs = iter(await self._run_when_serving(partial(self.logprobs, known_ids)))
        logprobs = []
        for token in ids[1:]:
            logprobs.append(next(known_logprobs) if token < vocabulary_size else UNKNOWN_TOKEN_LOGPROB)
        return logprobs

    async def _run_when_serving(self, work: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of `work`, which is begun once the engine is both awake and verified."""
        # This is a loop because either event may be cleared again during the wait for the other.
        while not (self._serving.is_set() and self._awake.is_set()):
            await self._serving.wait()
            await self._awake.wait()
        self._requests_running += 1
        try:
            return await work()
        finally:
            self._requests_running -= 1

    async def sleep(self) -> None:
        """Frees the GPU. In a deterministic run, the requests that are running first finish."""
        self._awake.clear()
        # An interrupted reply is prefilled again on waking, which rounds differently from decoding token by token.
        # There is no wait in the middle of a sync, when the running requests may be paused and could never finish.
        while self.is_deterministic and self._requests_running and self._serving.is_set():
            await asyncio.sleep(POLL_S)
        await super().sleep()

    async def health(self) -> Health:
        """Returns how full the engine is. It raises or hangs if the engine is broken."""
        # There is no ping during a sync. The engine may then be blocked on another process, and the sync has a timeout.
        if self._serving.is_set():
            await self._ping()
        is_working = self._requests_running and self._awake.is_set()
        return Health(load_over_capacity=self._reported_load() if is_working else 0.0)

    def _reported_load(self) -> float:
        """Returns how many engines like this one the present work would fill, for the autoscaler.

        With 0, the autoscaler goes only by the number of requests in flight. An engine overrides this if requests can
        queue inside it for another reason, as they do in vLLM when its KV cache is full.
        """
        return 0.0

    # The weight sync

    async def begin_sync(self, layout: WeightLayout) -> None:
        """Holds back new requests until `verify` passes, and raises unless `layout` lists the trained tensors."""
        self._serving.clear()
        layout.check_matches(self._trained_shapes)

    async def receive(self, version: int, delivery: Delivery) -> None:
        """Loads new weights from the transport that `delivery` names. Requests in flight keep their caches."""
        self._check_weights_on_device("load weights")
        tensors = await self.transports.fetch(delivery)  # None means that each process must receive them by itself.
        await self._load_weights(version, delivery if tensors is None else tensors)
        self.version = version

    async def verify(self, expected: WeightProbe, max_gap: float | None) -> float:
        """Compares the engine's checksums and log-probs with the learner's, and serves again if they agree.

        `expected` holds the learner's checksums, and its log-probs for a fixed text. Returns the mean gap between the
        two sets of log-probs. Raises `SyncError` if a tensor still has old values, or if the gap exceeds `max_gap`,
        which is positive, or None for the dtype's default.
        """
        self._check_awake("verify its weights")
        stale_names = await self._stale_tensors(expected)
        if stale_names:
            raise SyncError(f"it does not hold the learner's {list_first_few(stale_names)}")

        logprob_pairs = zip(await self.logprobs(expected.ids), expected.logprobs, strict=True)
        gap = fmean(abs(engine_logprob - learner_logprob) for engine_logprob, learner_logprob in logprob_pairs)
        max_gap = max_gap or MAX_LOGPROB_GAP_BY_DTYPE[str(self.dtype).removeprefix("torch.")]
        if not gap <= max_gap:  # Unlike `gap > max_gap`, this also catches a gap of NaN.
            raise SyncError(
                f"its log-probs differ from the learner's by {gap:.3g} on average, and sync.max_gap is {max_gap:g}"
            )
        self._serving.set()
        return gap

    # What each engine implements

    @abstractmethod
    async def start(self) -> None:
        """Loads the model from `self.folder`."""

    @abstractmethod
    async def run_transport(self, call: TransportCall) -> list[Any]:
        """Runs `LocalTransports.run(call, ...)` in each process that holds weights, and returns the results in order.

        The call may block, so it must not run on the event loop.
        """

    @abstractmethod
    async def logprobs(self, ids: list[int]) -> list[float]:
        """Returns the log-prob of each token of `ids` after the first, without waiting for verified weights."""

    @abstractmethod
    async def _stale_tensors(self, expected: WeightProbe) -> list[str]:
        """Returns the names of the tensors whose `raylrl.sync.tensors.checksum` is not in `expected.checksums`."""

    @abstractmethod
    async def _ping(self) -> None:
        """Returns once the inference backend answers a health check."""

    @abstractmethod
    async def _generate(self, request: Request) -> list[Completion]:
        """Returns `request.n` completions of `request.prompt_ids`, seeded by `request.seed`.

        Cancelling the call must stop the sampling. The completions match the regular expression `request.pattern`, if
        there is one, and honour `request.sampling`: max_tokens, min_tokens, temperature, top_p, top_k and
        repetition_penalty. Each `Completion` has:

        - `tokens.ids`, and in `tokens.arrays[raylrl.records.SAMPLER_LOGPROBS]` their log-probs under the distribution
          that each was drawn from, after the temperature, masks, penalty and truncation. A greedy token's log-prob is
          0. Any other array that the engine puts in `tokens.arrays` reaches the loss under its name;
        - `finish_reason`: "stop" if it ends with one of `self.chat.stop_ids` or `request.stop`, whose tokens it
          keeps, and else "length";
        - `tokens.versions` and `tokens.version_starts`: each value that `self.version` had during the sampling, and
          the index of the first token that was sampled under it;
        - `cached_tokens`: how many of the prompt's tokens came from a cache, and were not computed for this completion.
        """

    @abstractmethod
    async def _load_weights(self, version: int, weights: NamedTensors | Delivery) -> None:
        """Loads new weights by name: under LoRA, only the adapter's.

        If `weights` is a `Delivery`, each process reads the tensors from its own `LocalTransports.receive`.
        """
