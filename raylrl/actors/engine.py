"""What both engines do alike: sample from token ids, take new weights, and serve only once those are verified."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from statistics import fmean
from typing import Any, TypeVar

from transformers import AutoConfig

from raylrl.actors.cpu import thread_count
from raylrl.actors.sleep import Sleeping
from raylrl.actors.stop_strings import StopStrings
from raylrl.config.settings import Settings
from raylrl.errors import SyncError
from raylrl.models.chat import Chat
from raylrl.models.merge import model_folder
from raylrl.models.weights import Shapes, choose_trained, compute_dtype, empty_model, tied_names, trained_shapes
from raylrl.records import Completion, Health, Request
from raylrl.sync.layout import MAX_MEAN_GAP, WeightLayout, WeightProbe, some_of
from raylrl.sync.messages import Delivery, TransportCall
from raylrl.sync.routes import LocalTransports
from raylrl.sync.transport import NamedTensors

T = TypeVar("T")
POLL_S = 0.02
UNKNOWN_TOKEN_LOGPROB = -30.0  # Finite, as it goes into advantages, and far below that of any token in use.


class Engine(Sleeping):
    """To add an engine, implement the abstract methods here and in `Sleeping`, as their docstrings say. Register it:

    - its import path in `ENGINES` of `raylrl.rollout.model_pools`;
    - its name in `ModelSettings.engine` and `SEQUENCES_AT_ONCE` of `raylrl.config.models`. Then regenerate
      docs/settings.md.

    The memory plan counts any engine but vLLM as it does the transformers one, and refuses it `tensor_parallel`. A
    weight sync calls `begin_sync`, `receive` and `verify`, and a transport may call `run_transport` before `receive`.
    """

    def __init__(self, name: str, settings: Settings, is_trained: bool) -> None:
        super().__init__()
        self.settings, self.takes_turns = settings.models[name], settings.takes_turns(name)
        self.device = "cuda" if self.settings.gpus else "cpu"
        self.dtype = compute_dtype(self.settings.dtype, self.device)
        self.folder = model_folder(self.settings)
        self.chat = Chat(name, self.settings)
        self.threads = thread_count(settings, name, self.settings.min_replicas * self.settings.tensor_parallel)
        self.is_deterministic = settings.deterministic
        self.is_trained, self.version = is_trained, 0
        self.lora_config: Any = None  # Under LoRA, the PEFT config of the adapter that `_load` gets.
        self.tied_names: dict[str, str] = {}
        self.transports = LocalTransports()
        self._expected: Shapes = {}
        self._serving, self._generating = asyncio.Event(), 0
        if is_trained:
            self._learn_what_to_expect()
        else:
            self._serving.set()

    @cached_property
    def config(self) -> Any:
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def _learn_what_to_expect(self) -> None:
        """The trained tensors' names and shapes come from the model's config, as a check on the learner's list."""
        model = empty_model(self.folder)
        self.lora_config = choose_trained(model, self.settings)
        self._expected, self.tied_names = trained_shapes(model), tied_names(model)

    async def generate(self, request: Request) -> list[Completion]:
        completions = await self._when_serving(partial(self._generate, request))
        return list(map(StopStrings(request.stop, self.chat.decode).cut, completions)) if request.stop else completions

    async def read(self, ids: list[int]) -> list[float]:
        """`logprobs` as a task's request, which waits for the engine's turn and for verified weights.

        Another model with this tokenizer may have more spare embedding rows, and sample one. Such a token spells no
        text, so this model reads on without it, and finds it all but impossible.
        """
        rows = self.config.get_text_config().vocab_size
        known = [token for token in ids if token < rows]
        of_known = iter(await self._when_serving(partial(self.logprobs, known)))
        return [next(of_known) if token < rows else UNKNOWN_TOKEN_LOGPROB for token in ids[1:]]

    async def _when_serving(self, work: Callable[[], Awaitable[T]]) -> T:
        while not (self._serving.is_set() and self._awake.is_set()):
            await self._serving.wait()
            await self._awake.wait()
        self._generating += 1
        try:
            return await work()
        finally:
            self._generating -= 1

    async def sleep(self) -> None:
        self._awake.clear()
        while self.is_deterministic and self._generating and self._serving.is_set():
            await asyncio.sleep(POLL_S)  # A reply that was interrupted would round differently as it went on.
        await super().sleep()

    async def health(self) -> Health:
        if self._serving.is_set():  # A sync may wait on another engine, and has a deadline of its own.
            await self._ping()
        return Health(load=self._reported_load() if self._generating and self._awake.is_set() else 0.0)

    def _reported_load(self) -> float:
        """`Health.load`, for an engine that may queue requests while it has free slots."""
        return 0.0

    async def begin_sync(self, layout: WeightLayout) -> None:
        """New requests wait from here until `verify` passes."""
        self._serving.clear()
        layout.check_covers(self._expected)

    async def receive(self, version: int, delivery: Delivery) -> None:
        """Loads new weights from the transport that `delivery` names. Requests in flight keep their caches."""
        self._check_turn("load weights", only_weights=True)
        tensors = await self.transports.fetch(delivery)
        await self._load(version, delivery if tensors is None else tensors)
        self.version = version

    async def verify(self, expected: WeightProbe, max_gap: float | None) -> float:
        self._check_turn("verify its weights")
        if stale := await self._stale_tensors(expected):
            raise SyncError(f"it does not hold the learner's {some_of(stale)}")
        pairs = zip(await self.logprobs(expected.ids), expected.logprobs, strict=True)
        gap = fmean(abs(ours - theirs) for ours, theirs in pairs)
        max_gap = max_gap or MAX_MEAN_GAP[str(self.dtype).removeprefix("torch.")]
        if not gap <= max_gap:
            raise SyncError(
                f"its log-probs differ from the learner's by {gap:.3g} on average, and sync.max_gap is {max_gap:g}"
            )
        self._serving.set()
        return gap

    @abstractmethod
    async def start(self) -> None:
        """Loads the model from `self.folder`."""

    @abstractmethod
    async def run_transport(self, call: TransportCall) -> list[Any]:
        """Runs `LocalTransports.run(call, ...)` in each process that holds weights, and returns the results by rank.

        The call may block, so it must not run on the event loop.
        """

    @abstractmethod
    async def logprobs(self, ids: list[int]) -> list[float]:
        """The log-prob of each token of `ids` after the first."""

    @abstractmethod
    async def _stale_tensors(self, expected: WeightProbe) -> list[str]:
        """The names of the tensors whose `raylrl.sync.tensors.checksum` is not that in `expected.checksums`."""

    @abstractmethod
    async def _ping(self) -> None:
        """Returns once the inference backend answers a health check."""

    @abstractmethod
    async def _generate(self, request: Request) -> list[Completion]:
        """`request.n` completions of `request.prompt_ids`, seeded by `request.seed`. Cancelling it must stop them.

        They match the regular expression `request.pattern`, if there is one, and honour `request.sampling`: max_tokens,
        min_tokens, temperature, top_p, top_k and repetition_penalty. Each `Completion` has:

        - `tokens.ids`, and in `tokens.arrays[SAMPLER_LOGPROBS]` their log-probs under the distribution that each was
          drawn from, after the temperature, masks, penalty and truncation. A greedy token's log-prob is 0. Any other
          array that the engine puts in `tokens.arrays` reaches the loss under its name;
        - `finish_reason`: "stop" if it ends with one of `self.chat.stop_ids` or `request.stop`, whose tokens it
          keeps, and else "length";
        - `tokens.versions` and `tokens.version_starts`: each value that `self.version` had, and its first token;
        - `cached_tokens`: how many of the prompt's tokens were not computed for it.
        """

    @abstractmethod
    async def _load(self, version: int, weights: NamedTensors | Delivery) -> None:
        """Loads new weights by name: under LoRA, only the adapter's.

        If `weights` is a `Delivery`, each process reads the tensors from its own `LocalTransports.receive`.
        """
