"""Real learner groups and real engines, on Ray."""

import asyncio
import os
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray

from raylrl.commands.selftest.tiny import random_groups, save, tiny_model, tiny_tokenizer
from raylrl.config.models import Sampling
from raylrl.config.supervision import Timeouts
from raylrl.errors import RoleFailure, RunError, SyncError
from raylrl.records import Batch, Example, Request
from raylrl.rollout.rollouts import Rollouts
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.training.policy import Policy
from tests.support.commands import is_alive
from tests.support.local import job_of
from tests.support.messages import lines_naming, naming
from tests.support.turns import stop_string_in

pytestmark = pytest.mark.usefixtures("cluster")
PROMPT = list(range(10, 290))  # Longer than a block of vLLM's prefix cache, so that a stale one would be used.
SMALL_BUCKETS = "sync.bucket_mb=0.03"  # Small enough to part the pieces of vLLM's fused layers.
SHARDED = ("replicas=2", "learner.workers=2", "learner.zero=3")
VLLM = ("engine=vllm", "max_model_len=512", "engine_kwargs.kv_cache_memory_bytes=16000000")


@asynccontextmanager
async def started(folder, *words, run_words=()):
    model = [f"models.policy.{word}" for word in (f"path={folder}", "dtype=float32", *words)]
    job = job_of(*model, *run_words, SMALL_BUCKETS)
    async with Rollouts(job, job.roles) as rollouts, Policy("policy", rollouts) as policy:
        await policy.start()
        await policy.reset_optimizer_and_reference()
        yield policy, [replica.actor for replica in policy.engines.serving_replicas()]


async def gaps_to_learner(policy, engine, version):
    """For each sampled token, how far the engine's log-prob is from the learner's."""
    completions = await engine.call.remote("generate", Request(PROMPT, 3, Sampling(max_tokens=8), seed=version))
    gaps = []
    for completion in completions:
        assert completion.tokens.versions == [version]
        learned = await policy.learner.call("sequence_logprobs", PROMPT + completion.token_ids)
        gaps += np.abs(np.subtract(learned[len(PROMPT) - 1 :], completion.logprobs)).tolist()
    return np.array(gaps)


async def assert_parity_after_every_sync(policy, engines, *, max_gap=1e-4, mean_gap=1e-4, first=0):
    for version in range(first, first + 3):
        if version > first:
            await policy.learner.step(Batch("rl", random_groups(seed=version), lr=2e-2))
            assert (await gaps_to_learner(policy, engines[0], version - 1)).mean() > 4 * mean_gap
            await policy.sync_weights(version)
        for engine in engines:
            gaps = await gaps_to_learner(policy, engine, version)
            print(f"version {version}: max gap {gaps.max():.2g}, mean {gaps.mean():.2g}")
            assert gaps.max() < max_gap and gaps.mean() < mean_gap


async def assert_tempered_parity(policy, engine):
    for temperature in (0.6, 1.5):
        sampling = Sampling(max_tokens=8, min_tokens=8, temperature=temperature)
        first, again = [await engine.call.remote("generate", Request(PROMPT, 3, sampling, seed=7)) for _ in range(2)]
        assert [completion.token_ids for completion in first] == [completion.token_ids for completion in again]
        assert len({tuple(completion.token_ids) for completion in first}) == 3
        fields = {"temperature": temperature, "min_tokens": 8}
        examples = [
            Example(
                np.array(PROMPT + completion.token_ids), len(PROMPT), 1.0, completion.tokens.numpy_arrays(), **fields
            )
            for completion in first
        ]
        assert (await policy.learner.step(Batch("rl", examples, lr=0)))["logprob_gap"] < 2e-5


async def assert_a_reply_in_flight_outlasts_a_sync(policy, engine, version):
    long = Request(PROMPT, 1, Sampling(max_tokens=200, min_tokens=200), seed=0)
    in_flight = asyncio.gather(*(engine.call.remote("generate", replace(long, seed=seed)) for seed in range(2)))
    await asyncio.sleep(0.1)
    await policy.sync_weights(version + 1)
    for (completion,) in await in_flight:
        assert len(completion.token_ids) == 200
        assert completion.tokens.versions == [version, version + 1]
        first, switch = completion.tokens.version_starts
        assert first == 0 < switch < 200


async def assert_a_withheld_tensor_fails_by_name(policy, engine):
    layout = policy.sync.layout
    *kept, (withheld, _) = layout.shapes_by_bucket[-1]
    policy.sync.layout = replace(layout, shapes_by_bucket=[*layout.shapes_by_bucket[:-1], kept])
    with pytest.raises(SyncError, match=naming("policy", "refuses", "lacks", withheld)):
        await policy.sync_weights(9)
    asked = engine.call.remote("generate", Request(PROMPT, 1, Sampling(max_tokens=1), seed=0))
    assert ray.wait([asked], timeout=1) == ([], [asked])


async def assert_more_prompts_than_fit_a_batch_are_answered(engine):
    requests = (Request([first, *PROMPT, *PROMPT[:200]], 1, Sampling(max_tokens=1), seed=0) for first in range(3, 27))
    answers = await asyncio.gather(*(engine.call.remote("generate", request) for request in requests))
    assert [len(completion.token_ids) for (completion,) in answers] == [1] * 24


async def assert_a_second_turn_is_cached_and_ends_at_a_stop_string(policy, engine):
    asked = Request(PROMPT[::-1], 2, Sampling(max_tokens=110, min_tokens=110), seed=1)  # vLLM caches blocks of 128.
    first, second = await engine.call.remote("generate", asked)
    assert min(first.cached_tokens, second.cached_tokens) == 0
    assert first.cached_tokens + second.cached_tokens >= 256
    asked = Request([*asked.prompt_ids, *first.token_ids, 8, 9], 1, Sampling(max_tokens=40), seed=1)
    (whole,) = await engine.call.remote("generate", asked)
    assert len(PROMPT) < whole.cached_tokens < len(asked.prompt_ids)
    stop, count = stop_string_in(whole.token_ids, tiny_tokenizer().decode)
    (stopped,) = await engine.call.remote("_generate", replace(asked, stop=[stop]))  # Nothing cuts this afterwards.
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", whole.token_ids[:count])
    assert stopped.tokens.versions == whole.tokens.versions
    learned = await policy.learner.call("sequence_logprobs", asked.prompt_ids + stopped.token_ids)
    assert stopped.logprobs == pytest.approx(learned[-count:], abs=1e-4)


async def assert_its_health_check_shows_its_queue(engine):
    """The cache holds some 40 of these, and the engine has 128 slots."""
    sampling = Sampling(max_tokens=10, min_tokens=10)
    requests = (Request([first, *PROMPT], 1, sampling, seed=0) for first in range(3, 73))
    answers = asyncio.gather(*(engine.call.remote("generate", request) for request in requests))
    loads = []
    while not answers.done():
        loads.append((await engine.health.remote()).load_over_capacity)
    assert max(loads) > 1.5 and (await engine.health.remote()).load_over_capacity == 0


async def assert_one_missed_update_is_refused(policy, engine):
    async def lose_it(version, weights):
        pass

    await engine.__ray_call__.remote(lambda replica: setattr(replica._service, "_load_weights", lose_it))
    policy.sync.candidate_transports = [ObjectStoreTransport]
    await policy.learner.step(Batch("rl", random_groups(), lr=5e-7))
    with pytest.raises(SyncError, match=naming("policy", "not hold", "learner's")):
        await policy.sync_weights(9)


async def assert_its_death_is_named(learner):
    ray.kill((await learner._mailbox.registered_workers.remote())[0])
    with pytest.raises(RunError, match=naming("learner of policy", "died")):
        await learner.call("reset_optimizer_and_reference")


async def assert_an_overdue_write_counts_as_a_hang(learner):
    learner._settings = learner._settings.model_copy(update={"timeouts": Timeouts(storage_s=2)})
    writing = asyncio.ensure_future(learner.wait_until_saved())
    with pytest.raises(RoleFailure, match="writing a checkpoint"):
        async with asyncio.timeout(60):
            while True:  # Training goes on beside the write, and must not pass for its progress.
                await learner.call("sequence_logprobs", PROMPT)
    with pytest.raises(RoleFailure, match="writing a checkpoint"):
        await writing


async def assert_its_children_die_with_it(engine):
    actor = psutil.Process(await engine.__ray_call__.remote(lambda replica: os.getpid()))
    children = actor.children(recursive=True)
    assert len(children) >= 3
    actor.kill()
    async with asyncio.timeout(30):
        while any(map(is_alive, children)):
            await asyncio.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", [(), pytest.param(VLLM, marks=[pytest.mark.vllm, pytest.mark.long])], ids=["transformers", "vllm"]
)
async def test_two_engines_follow_two_zero3_workers_with_tied_embeddings(tmp_path, engine):
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=2.0)
    async with started(save(model, tmp_path), *SHARDED, *engine) as (policy, engines):
        assert len(engines) == 2
        await assert_parity_after_every_sync(policy, engines)
        await assert_tempered_parity(policy, engines[1])
        await assert_a_reply_in_flight_outlasts_a_sync(policy, engines[0], version=2)
        policy.engines.resize(1)  # The broadcast is built anew for the one that stays.
        await policy.sync_weights(4)
        await assert_parity_after_every_sync(policy, engines[:1], first=4)
        await assert_a_withheld_tensor_fails_by_name(policy, engines[0])


@pytest.mark.parametrize(
    "engine",
    [pytest.param((), marks=pytest.mark.long), pytest.param(VLLM, marks=pytest.mark.vllm)],
    ids=["transformers", "vllm"],
)
@pytest.mark.slow
async def test_an_engine_follows_an_adapter_and_a_lost_learner_is_named(llama, engine):
    async with started(llama, "lora.rank=4", "lora.alpha=8", "learner.zero=3", *engine) as (policy, engines):
        await assert_parity_after_every_sync(policy, engines)
        await assert_more_prompts_than_fit_a_batch_are_answered(engines[0])
        await assert_a_second_turn_is_cached_and_ends_at_a_stop_string(policy, engines[0])
        if engine:
            await assert_its_health_check_shows_its_queue(engines[0])
        await assert_a_withheld_tensor_fails_by_name(policy, engines[0])
        if engine:
            await assert_an_overdue_write_counts_as_a_hang(policy.learner)
        else:
            await assert_its_death_is_named(policy.learner)


@pytest.mark.slow
async def test_an_engine_in_turns_gets_weights_by_ipc_and_one_beside_it_by_broadcast(llama):
    async with started(llama, "replicas=2", run_words=["colocate=true"]) as (policy, _):
        await policy.learner.step(Batch("rl", random_groups(), lr=2e-2))
        metrics = await policy.sync_weights(1)
        assert metrics["policy/sync_gap"] < 1e-4
        assert lines_naming(policy.sync.describe(), "2 engines", "IPC", "broadcast", "gloo")


@pytest.mark.vllm
async def test_vllm_follows_full_weights_by_broadcast_and_through_the_object_store(llama):
    """This is not marked `long`, as reloading weights relies on parts of vLLM that any release may change."""
    async with started(llama, *VLLM) as (policy, engines):
        await assert_parity_after_every_sync(policy, engines)
        assert "by broadcast" in policy.sync.describe()
        policy.sync.candidate_transports = [ObjectStoreTransport]
        await assert_parity_after_every_sync(policy, engines, first=2)
        assert "object store" in policy.sync.describe()
        await assert_one_missed_update_is_refused(policy, engines[0])


@pytest.mark.vllm
@pytest.mark.long
async def test_a_tensor_parallel_engine_follows_in_bf16_by_broadcast_and_through_the_object_store(tmp_path):
    folder = save(tiny_model(tie_word_embeddings=False), tmp_path)
    bounds = {"max_gap": 0.1, "mean_gap": 0.03}
    async with started(folder, "dtype=bfloat16", "tensor_parallel=2", "learner.zero=2", *VLLM) as (policy, engines):
        await assert_parity_after_every_sync(policy, engines, **bounds)
        policy.sync.candidate_transports = [ObjectStoreTransport]
        await assert_parity_after_every_sync(policy, engines, first=2, **bounds)
        await assert_one_missed_update_is_refused(policy, engines[0])
        await assert_its_children_die_with_it(engines[0])


@pytest.mark.vllm
@pytest.mark.long
async def test_an_adapter_that_vllm_would_apply_only_in_part_is_refused(llama):
    with pytest.raises(SyncError, match=r"vLLM.*not apply.*adapter.*model\.layers\.0\.mlp\.down_proj"):
        async with started(llama, "lora.rank=4", *VLLM, "engine_kwargs.lora_target_modules=[o_proj]"):
            pass
