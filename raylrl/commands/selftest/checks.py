"""The checks of the learner and of each engine, in groups that share their roles."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from raylrl.cluster.nodes import Node
from raylrl.cluster.resources import learner_resources, run_resources
from raylrl.commands.selftest.results import Check, Outcome, Results
from raylrl.commands.selftest.testbed import SHARED_GPU, Testbed, why_no_vllm
from raylrl.commands.selftest.tiny import EOS, random_groups
from raylrl.commands.smoke import parity
from raylrl.config.models import Sampling
from raylrl.errors import RunError
from raylrl.learner.group import LearnerGroup
from raylrl.records import Batch, Request
from raylrl.rollout.rollouts import Rollouts
from raylrl.sync.broadcast import BroadcastTransport
from raylrl.sync.ipc import IpcTransport
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.sync.routes import TRANSPORTS, choose_transport
from raylrl.sync.transport import Transport
from raylrl.tasks.job import Job
from raylrl.training.policy import Policy

REPLACEMENT_S, POLL_S = 300, 0.2
LONG_REPLY_TOKENS = 300
LARGE_LR = 2e-2  # One step at this rate takes the tiny model far from where it was.


async def check_learner(testbed: Testbed, results: Results) -> None:
    words = [f"models.policy.learner.workers={1 if testbed.gpus == 1 else 2}"]
    nodes = testbed.two_nodes()
    cores = sorted(it.resources.get("CPU", 0) for it in nodes)
    if (
        nodes and (over_half := cores[1] // 2 + 1) <= cores[0]
    ):  # Ray Train uses one node, unless two workers overfill it.
        words += [f"models.policy.learner.cpus={over_half}", _on("models.policy.learner", *nodes)]
    job = testbed.job("transformers", min(testbed.gpus, 1), *words)

    @asynccontextmanager
    async def learner() -> AsyncIterator[LearnerGroup]:
        await testbed.make_room([learner_resources(job.settings, "policy")])
        async with LearnerGroup("policy", job.settings, [EOS]) as group:
            await group.start()
            yield group

    async def in_workers(function: str, arguments: tuple[Any, ...], group: LearnerGroup) -> Outcome:
        status, found = await group.call("run", _in_learner(function), job.settings.shared(), *arguments)
        return status, f"{found}{', across two nodes' * (len(group.nodes) > 1)}"

    checks: dict[str, Check[LearnerGroup]] = {
        "attention kernel": partial(in_workers, "attention", ()),
        "chunked head": partial(in_workers, "head", (False,)),
        "compiled head": partial(in_workers, "head", (True,))
        if testbed.gpus
        else "only a learner on a GPU compiles it",
        **{f"ZeRO {stage}": partial(in_workers, "zero_stage", (stage,)) for stage in range(4)},
        "long sequences": partial(in_workers, "long_sequences", ()),
        "save and resume": partial(in_workers, "save_and_resume", (str(testbed.folder / "checkpoint"),)),
    }
    await results.add_all(learner(), checks)


@dataclass
class _Roles:
    policy: Policy
    version: int = 0

    async def sampling(self) -> str:
        return f"its log-probs are within {await parity(self.policy):.1g} of the learner's"

    async def sync(self, *, only_by: type[Transport] | None = None) -> str:
        """Trains a step and syncs it, by the transport that a run would choose unless `only_by` names another."""
        self.policy.sync.candidates = [only_by] if only_by else TRANSPORTS
        if not await self._train_and_sync():
            raise RunError("the engine failed in the sync, for the cause that is shown above")
        return f"{self.policy.sync.describe()}; {await self.sampling()}"

    async def turns(self) -> str:
        """A long reply is begun before the learner's turn, and must go on after it."""
        (engine, *_), tokens = self.policy.engines.serving(), LONG_REPLY_TOKENS
        request = Request([5, 6, 7], 1, Sampling(max_tokens=tokens, min_tokens=tokens), seed=0)
        reply = asyncio.ensure_future(engine.stub("episode_s").generate(request))
        await asyncio.sleep(POLL_S)
        found = await self.sync()
        async with self.policy.engines.turn():
            (completion,) = await reply
        if len(completion.token_ids) != tokens:
            raise RunError(f"a reply of {tokens} tokens had {len(completion.token_ids)} after its engine had slept")
        return f"both slept and woke; {found}"

    async def killed_engine(self) -> str:
        self.policy.sync.candidates = TRANSPORTS
        (engine,) = self.policy.engines.serving()
        await self.policy.learner.call("run", _in_learner("kill_in_next_broadcast"), engine.actor)
        if await self._train_and_sync():
            raise RunError("the sync passed, though its engine was killed")
        async with asyncio.timeout(REPLACEMENT_S):
            while not self.policy.wants_sync:
                await asyncio.sleep(POLL_S)
        if not await self.policy.sync_weights(self.version):
            raise RunError("the replacement did not get its weights")
        return f"the learner went on, and the engine was replaced; {await self.sampling()}"

    async def _train_and_sync(self) -> bool:
        self.version += 1
        await self.policy.learner.step(Batch("rl", random_groups(seed=self.version), LARGE_LR))
        return bool(await self.policy.sync_weights(self.version))


async def check_engine(engine: str, testbed: Testbed, results: Results) -> None:
    words = ["models.policy.learner.zero=3", f"models.policy.learner.workers={2 if testbed.gpus > 2 else 1}"]
    if nodes := testbed.two_nodes():
        words = [words[0], _on("models.policy.learner", nodes[0]), _on("models.policy", nodes[1])]
    job = testbed.job(engine, SHARED_GPU if testbed.gpus == 1 else min(testbed.gpus, 1), *words)

    @asynccontextmanager
    async def roles(job: Job) -> AsyncIterator[_Roles]:
        # The task's frozen models are never called here, so they need no room.
        await testbed.make_room([resources for resources in run_resources(job) if resources.pool in (None, "policy")])
        async with Rollouts(job, job.roles) as rollouts, Policy("policy", rollouts) as policy:
            await policy.start()
            await policy.reset_optimizer_and_reference()
            yield _Roles(policy)

    # With a single GPU, the engine and the learner each have a fraction of it.
    usual_transport = choose_transport(job.settings.models["policy"], is_on_learner_gpu=testbed.gpus == 1)
    no_nccl = None if usual_transport is BroadcastTransport else "NCCL needs two GPUs"
    checks: dict[str, Check[_Roles]] = {
        f"{engine}: sampling": _Roles.sampling,
        f"{engine}: broadcast": no_nccl or _Roles.sync,
        f"{engine}: object store": partial(_Roles.sync, only_by=ObjectStoreTransport),
    }
    if usual_transport is IpcTransport:
        checks[f"{engine}: shared card"] = _Roles.sync
    if engine == testbed.usual_engine:
        checks[f"{engine}: killed engine"] = no_nccl or _Roles.killed_engine
    reason = why_no_vllm(testbed.gpus) if engine == "vllm" else None
    await results.add_all(roles(job), dict.fromkeys(checks, reason) if reason else checks)
    words = [words[0], "colocate=true", f"models.policy.learner.workers={2 if testbed.gpus > 1 else 1}"]
    job = testbed.job(engine, min(testbed.gpus, 1), *words)
    await results.add_all(roles(job), {f"{engine}: taking turns": reason or _Roles.turns})


def _on(role: str, *nodes: Node) -> str:
    selector = f"in({','.join(str(it.id) for it in nodes)})"
    return f"{role}.labels={json.dumps({'ray.io/node-id': selector})}"


def _in_learner(name: str) -> Callable[..., Any]:
    """By name, so that the mailbox that carries it need not import torch and DeepSpeed."""
    return lambda *arguments: getattr(import_module("raylrl.commands.selftest.in_learner"), name)(*arguments)
