"""The self-test's checks of the learner and of each engine, which run on a Ray cluster with a tiny model.

Each group of checks starts its *roles*, the processes of a learner or of engines, once, and all its checks share them.
Settings are given as *words*, which are "key=value" strings as on the command line. A *job* is a task with its resolved
settings. A check returns a sentence on what it measured, and raises an error if it fails.

A *learner* is the group of worker processes that trains a model, and an *engine* is a process that samples from it. A
*sync* sends the learner's weights to the engines by a *transport*: an NCCL or Gloo broadcast, Ray's object store, or
CUDA IPC on a shared GPU. The *testbed* has the tiny model, a temporary folder and the number of GPUs.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from raylrl.cluster.nodes import Node
from raylrl.cluster.resources import learner_resources, training_run_resources
from raylrl.commands.selftest.results import Check, Outcome, Results
from raylrl.commands.selftest.testbed import SHARED_GPU_FRACTION, Testbed, why_no_vllm
from raylrl.commands.selftest.tiny import EOS, random_groups
from raylrl.commands.smoke import check_logprob_gap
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

REPLACEMENT_TIMEOUT_S = 300
POLL_S = 0.2
LONG_REPLY_TOKENS = 300
LARGE_LR = 2e-2  # One step at this rate takes the tiny model far from where it was.
ZERO_STAGES = (0, 1, 2, 3)
ZERO_3_WORD = "models.policy.learner.zero=3"


async def check_learner(testbed: Testbed, results: Results) -> None:
    """Starts a learner, and runs the checks of in_learner.py in its workers."""
    job = testbed.build_job("transformers", testbed.gpus_if_unshared, *_learner_words(testbed))

    @asynccontextmanager
    async def started_learner() -> AsyncIterator[LearnerGroup]:
        await testbed.wait_for_room_and_copy_model([learner_resources(job.settings, "policy")])
        stop_ids = [EOS]
        async with LearnerGroup("policy", job.settings, stop_ids) as learner:
            await learner.start()
            yield learner

    def in_workers(function_name: str, *arguments: Any) -> Check[LearnerGroup]:
        """Returns a check that calls this function of in_learner.py in every worker, with the job's settings."""

        async def check(learner: LearnerGroup) -> Outcome:
            function = _function_in_learner(function_name)
            # Every worker runs `function(its_learner, settings, *arguments)`. The first worker's result comes back.
            status, detail = await learner.call(
                "run_function", function, job.settings.without_task_settings(), *arguments
            )
            if len(learner.nodes) > 1:
                detail += ", across two nodes"
            return status, detail

        return check

    # A check that cannot run here is replaced by a text that says why.
    checks: dict[str, Check[LearnerGroup]] = {
        "attention kernel": in_workers("check_attention"),
        "chunked head": in_workers("check_chunked_head"),
        "compiled head": in_workers("check_compiled_head") if testbed.gpus else "only a learner on a GPU compiles it",
    }
    for stage in ZERO_STAGES:
        checks[f"ZeRO {stage}"] = in_workers("check_zero_stage", stage)
    checks["long sequences"] = in_workers("check_long_sequences")
    checks["save and resume"] = in_workers("check_save_and_resume", str(testbed.folder / "checkpoint"))
    await results.run_checks_with(started_learner(), checks)


def _learner_words(testbed: Testbed) -> list[str]:
    """Returns the settings of a learner with two workers if there is room, on two nodes if that can be arranged."""
    workers = 1 if testbed.gpus == 1 else 2
    words = [f"models.policy.learner.workers={workers}"]
    nodes = testbed.two_free_nodes()
    if nodes:
        # Ray Train puts both workers on one node, unless together they need more cores than either node has.
        fewer_cores, more_cores = sorted(node.resources.get("CPU", 0) for node in nodes)
        cores_per_worker = more_cores // 2 + 1
        if cores_per_worker <= fewer_cores:
            words.append(f"models.policy.learner.cpus={cores_per_worker}")
            words.append(_placement_word("models.policy.learner", *nodes))
    return words


async def check_engine(engine: str, testbed: Testbed, results: Results) -> None:
    """Starts a learner and an engine of this kind, and checks sampling, each way to sync weights, and colocation."""
    job = _job_with_separate_engine(engine, testbed)
    # With a single GPU, the engine and the learner each have a fraction of it.
    usual_transport = choose_transport(job.settings.models["policy"], is_on_learner_gpu=testbed.gpus == 1)
    why_no_broadcast = None if usual_transport is BroadcastTransport else "NCCL needs two GPUs"
    why_no_engine = why_no_vllm(testbed.gpus) if engine == "vllm" else None

    # A check that cannot run here is replaced by a text that says why. So `why_no_broadcast or check` is the check only
    # if nothing stands in its way.
    checks: dict[str, Check[_PolicyChecks]] = {
        f"{engine}: sampling": _PolicyChecks.sampling,
        f"{engine}: broadcast": why_no_broadcast or _PolicyChecks.sync,
        f"{engine}: object store": partial(_PolicyChecks.sync, only_by=ObjectStoreTransport),
    }
    if usual_transport is IpcTransport:
        checks[f"{engine}: shared card"] = _PolicyChecks.sync
    if engine == testbed.usual_engine:
        checks[f"{engine}: killed engine"] = why_no_broadcast or _PolicyChecks.killed_engine
    if why_no_engine:
        checks = dict.fromkeys(checks, why_no_engine)
    await results.run_checks_with(_started_policy(testbed, job), checks)

    workers = 2 if testbed.gpus > 1 else 1
    colocated_words = [ZERO_3_WORD, "colocate=true", f"models.policy.learner.workers={workers}"]
    colocated_job = testbed.build_job(engine, testbed.gpus_if_unshared, *colocated_words)
    checks = {f"{engine}: taking turns": why_no_engine or _PolicyChecks.taking_turns}
    await results.run_checks_with(_started_policy(testbed, colocated_job), checks)


def _job_with_separate_engine(engine: str, testbed: Testbed) -> Job:
    """Returns a job whose engine and learner run at the same time, on different nodes if there are two."""
    words = [ZERO_3_WORD]
    nodes = testbed.two_free_nodes()
    if nodes:
        learner_node, engine_node = nodes
        words.append(_placement_word("models.policy.learner", learner_node))
        words.append(_placement_word("models.policy", engine_node))
    else:
        workers = 2 if testbed.gpus > 2 else 1  # The engine needs a GPU beside the learner's.
        words.append(f"models.policy.learner.workers={workers}")
    gpus_per_process = SHARED_GPU_FRACTION if testbed.gpus == 1 else testbed.gpus_if_unshared
    return testbed.build_job(engine, gpus_per_process, *words)


@dataclass
class _PolicyChecks:
    """The checks that run on a started `Policy`, which is a learner together with its engines."""

    policy: Policy
    version: int = 0
    """The number of steps trained, which is the version of the learner's weights."""

    async def sampling(self) -> str:
        """Checks that the engines' log-probs of the tokens that they sample match the learner's."""
        logprob_gap = await check_logprob_gap(self.policy)
        return f"its log-probs are within {logprob_gap:.1g} of the learner's"

    async def sync(self, *, only_by: type[Transport] | None = None) -> str:
        """Trains a step and syncs it, by the transport that a run would choose unless `only_by` names another."""
        self.policy.sync.candidate_transports = [only_by] if only_by else TRANSPORTS
        if not await self._train_and_sync():
            raise RunError("the engine failed in the sync, for the cause that is shown above")
        return f"{self.policy.sync.describe()}; {await self.sampling()}"

    async def taking_turns(self) -> str:
        """Checks colocation, in which an engine sleeps and frees its memory while the learner trains on its device.

        A long reply is begun before a training step, and must be completed once the engine wakes.
        """
        engine = self.policy.engines.serving_replicas()[0]
        sampling = Sampling(max_tokens=LONG_REPLY_TOKENS, min_tokens=LONG_REPLY_TOKENS)
        request = Request(prompt_ids=[5, 6, 7], n=1, sampling=sampling, seed=0)
        engine_with_deadline = engine.stub("episode_s")  # Its calls time out after timeouts.episode_s.
        pending_completions = asyncio.ensure_future(engine_with_deadline.generate(request))
        await asyncio.sleep(POLL_S)  # This lets the reply begin.
        sync_detail = await self.sync()
        async with self.policy.engines.turn():  # The engines have the device, and are awake, within this block.
            (completion,) = await pending_completions
        reply_length = len(completion.token_ids)
        if reply_length != LONG_REPLY_TOKENS:
            raise RunError(f"a reply of {LONG_REPLY_TOKENS} tokens had {reply_length} after its engine had slept")
        return f"both slept and woke; {sync_detail}"

    async def killed_engine(self) -> str:
        """Checks that the learner survives an engine's death in a broadcast, and that a new engine gets the weights."""
        self.policy.sync.candidate_transports = TRANSPORTS
        (engine,) = self.policy.engines.serving_replicas()
        await self.policy.learner.call("run_function", _function_in_learner("kill_in_next_broadcast"), engine.actor)
        if await self._train_and_sync():
            raise RunError("the sync passed, though its engine was killed")
        async with asyncio.timeout(REPLACEMENT_TIMEOUT_S):
            while not self.policy.has_engine_awaiting_sync:  # The policy wants a sync once the new engine is up.
                await asyncio.sleep(POLL_S)
        if not await self.policy.sync_weights(self.version):
            raise RunError("the replacement did not get its weights")
        return f"the learner went on, and the engine was replaced; {await self.sampling()}"

    async def _train_and_sync(self) -> bool:
        """Trains one step on random replies, and returns whether an engine then got the new weights."""
        self.version += 1
        await self.policy.learner.step(Batch("rl", random_groups(seed=self.version), lr=LARGE_LR))
        return bool(await self.policy.sync_weights(self.version))


@asynccontextmanager
async def _started_policy(testbed: Testbed, job: Job) -> AsyncIterator[_PolicyChecks]:
    """Starts the job's learner and engines, and stops them when the block ends."""
    # For a model's engines, `pool_name` is the model's name. For the learner and the rollout workers, it is None.
    # The task's other models, such as its judge, are never called here, so they need no room.
    needed_roles = [role for role in training_run_resources(job) if role.pool_name in (None, "policy")]
    await testbed.wait_for_room_and_copy_model(needed_roles)
    async with Rollouts(job, job.roles) as rollouts, Policy("policy", rollouts) as policy:
        await policy.start()
        await policy.reset_optimizer_and_reference()  # This also makes the first sync, after which the engines serve.
        yield _PolicyChecks(policy)


def _placement_word(settings_prefix: str, *nodes: Node) -> str:
    """Returns the setting that keeps a role on these nodes, by one of Ray's label selectors."""
    node_ids = ",".join(str(node.id) for node in nodes)
    labels = {"ray.io/node-id": f"in({node_ids})"}
    return f"{settings_prefix}.labels={json.dumps(labels)}"


def _function_in_learner(name: str) -> Callable[..., Any]:
    """Returns a wrapper for the function `name` of in_learner.py, which imports that module only when it is called.

    The wrapper is pickled, and passes through another Ray actor on its way to the workers. The late import saves that
    actor from importing torch and DeepSpeed.
    """

    def call(*arguments: Any) -> Any:
        function = getattr(import_module("raylrl.commands.selftest.in_learner"), name)
        return function(*arguments)

    return call
