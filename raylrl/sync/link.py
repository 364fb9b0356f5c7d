"""The driver's calls to a policy's learner and engines during a weight sync.

Every call has the deadline `timeouts.sync_s`, and an engine that fails in a call is replaced. The sync itself and the
driver's side of each transport make all their calls through a `SyncLink`, so those rules are written only here.

A *transport* is one way to move the weights, such as an NCCL broadcast. The engines of one model are a *pool*, and each
is a *replica*. A colocated learner *takes turns* with its engines on the same GPUs. Whichever of them does not have the
turn is *asleep*, with its tensors off the GPUs.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Protocol

from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Replica, SharedGpu
from raylrl.cluster.turns import Turns, TurnTaker
from raylrl.config.settings import Settings
from raylrl.errors import ChannelBroken, EngineFailure, RoleFailure, RunError, SyncError
from raylrl.sync.messages import Delivery, TransportCall


class LearnerHandle(TurnTaker, Protocol):
    """What a sync needs of a learner. `raylrl.learner.group.LearnerGroup` implements it."""

    @property
    def nodes(self) -> list[str]:
        """The ids of the nodes that the learner's workers are on."""

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Returns a block within which the learner is awake, and so can take commands."""

    async def reserved_gpus(self) -> list[SharedGpu]:
        """Returns the GPUs that Ray has reserved for the workers, in whole or in part."""

    async def sleep(self, *, keeps_weights: bool = ...) -> None:
        """Moves the learner's tensors off its GPUs. With `keeps_weights`, the weights stay."""

    async def call_within_turn(
        self, command: str, *arguments: Any, timeout_key: str = ..., request: str | None = ...
    ) -> Any:
        """Runs a method in every worker, and returns rank 0's answer. `request` names the work in errors."""


class SyncLink:
    """The driver's connection to one policy's learner and engines."""

    def __init__(
        self, name: str, settings: Settings, learner: LearnerHandle, pool: Callable[[], Pool], turns: Turns
    ) -> None:
        """`pool` returns the engines' pool. It is a function, as a run may replace the pool with a new one."""
        self.model_settings = settings.models[name]
        self.timeout_s = settings.timeouts.sync_s
        self.learner = learner
        self.pool = pool
        self.shared_gpus_by_engine: dict[Replica, Sequence[SharedGpu]] = {}
        """For each engine that is on the learner's GPUs, the GPU of each of its processes."""
        self.is_transferring = False
        """Whether engines may be waiting for the learner, or be only partly awake. A broken sync leaves it set.

        The sync and the transports set and clear this.
        """
        self._takes_turns = settings.is_colocated(name)
        self._turns = turns

    async def command_learner(self, command: str, *arguments: Any) -> Any:
        """Runs one of the learner's own methods in every worker, and returns rank 0's answer."""
        return await self.learner.call_within_turn(command, *arguments, timeout_key="sync_s")

    async def command_engines(self, engines: list[Replica], method: str, *arguments: Any) -> list[Any]:
        """Runs one of the engines' own methods in each of `engines`, and returns their answers in order."""
        calls = {engine: self._call_engine(engine, method, arguments, request=method) for engine in engines}
        return await self._gather_engine_answers(calls)

    async def run_in_learner(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs a method of a transport's sending side in every worker, and returns rank 0's answer."""
        call = TransportCall.from_method(method, *arguments, **keywords)
        return await self.learner.call_within_turn("run_transport", call, timeout_key="sync_s", request=call.method)

    async def run_in_engine(self, engine: Replica, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Runs a method of a transport's receiving side in `engine`, and returns a list of each process's answer."""
        call = TransportCall.from_method(method, *arguments, **keywords)
        return await self._call_engine(engine, "run_transport", (call,), request=call.method)

    async def run_in_engines(self, engines: list[Replica], method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Does `run_in_engine` for all `engines` at once, and returns their answers in order."""
        calls = {engine: self.run_in_engine(engine, method, *arguments) for engine in engines}
        return await self._gather_engine_answers(calls)

    async def load_while_sending(
        self, sending: Awaitable[Any], engines: list[Replica], version: int, delivery: Delivery
    ) -> None:
        """Has `engines` load the weights while the learner sends them. `sending` is a call of `run_in_learner`.

        `delivery` tells an engine which transport brings the weights, and how they are laid out.
        """
        receiving = {}
        for engine in engines:
            receiving[engine] = self._call_engine(engine, "receive", (version, delivery), request="receive")
        await self.wait_for_learner_and_engines(sending, receiving)

    async def wait_for_learner_and_engines(
        self, sending: Awaitable[Any], receiving: Mapping[Replica, Awaitable[Any]]
    ) -> Any:
        """Waits for a call to the learner and for calls to engines that depend on it. Returns the learner's answer.

        If one call fails, the others would wait for it until their deadline. So every engine that has not finished is
        ended and replaced. That also ends the learner's wait for those engines.
        """
        learner_call = asyncio.ensure_future(sending)
        engine_calls = {engine: asyncio.ensure_future(call) for engine, call in receiving.items()}
        all_calls = [*engine_calls.values(), learner_call]  # An engine's error says more, so the engines come first.
        try:
            await asyncio.wait(all_calls, return_when=asyncio.FIRST_EXCEPTION)
            errors = [call.exception() for call in all_calls if call.done() and call.exception()]
            if not errors:
                return learner_call.result()

            cause = RunError(str(errors[0]))
            unfinished = [engine for engine, call in engine_calls.items() if not call.done() or call.exception()]
            for engine in unfinished:
                self.pool().replace_failed_replica(engine.actor, cause)
            with suppress(ChannelBroken):  # A failed broadcast leaves the learner healthy. Any other error is raised.
                await learner_call
            if unfinished:
                raise EngineFailure(str(cause))  # The caller then repeats the sync with the remaining engines.
            raise RoleFailure(str(cause))  # Only the learner's call failed, so the run has to restart.
        finally:
            for call in all_calls:
                if not call.done():
                    call.cancel()
                elif not call.cancelled():
                    call.exception()  # asyncio would log an exception that nobody has looked at.

    async def put_learner_and_engine_weights_on_gpus(self) -> None:
        """If the learner and the engines take turns on their GPUs, leaves both with their weights there.

        To make room for the two copies, the learner's optimiser and the engines' caches are off the GPUs. The learner
        can then only send weights, until its next turn.
        """
        if not self._takes_turns:
            return
        self._turns.begin_handover(self.pool())  # This records that both are partly awake, for the next turn to undo.
        await self.learner.sleep(keeps_weights=True)
        await self.pool().wake(only_weights=True)

    async def _gather_engine_answers(self, calls: Mapping[Replica, Awaitable[Any]]) -> list[Any]:
        """Returns each engine's answer. If some engines fail, it has those replaced and raises `EngineFailure`.

        An engine raises `SyncError` if the weights do not fit its model, or differ from the learner's once loaded.
        """
        answers = await asyncio.gather(*calls.values(), return_exceptions=True)
        if all(isinstance(answer, SyncError) for answer in answers):
            # Every engine refuses, so the fault is in what was sent. A replacement engine would refuse it too.
            raise answers[0]

        errors = []
        for engine, answer in zip(calls, answers, strict=True):
            if isinstance(answer, RunError):
                self.pool().replace_failed_replica(engine.actor, answer)
                errors.append(answer)
        if errors:
            raise EngineFailure(str(errors[0]))
        return answers

    async def _call_engine(self, engine: Replica, method: str, arguments: tuple[Any, ...], *, request: str) -> Any:
        """Returns the result of one of the engine's methods. `request` names the work in error messages."""
        result_ref = engine.actor.call.remote(method, *arguments)  # The actor's `call` runs the method of that name.
        try:
            # "sync_s" names the setting under `timeouts` that limits the wait.
            return await engine.wait(result_ref, "sync_s", f"{request} in a sync")
        except SyncError as error:
            raise SyncError(f"{engine.role} refuses the weight sync: {error}.") from None
