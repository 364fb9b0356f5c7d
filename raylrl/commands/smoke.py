"""Proves a cluster with the job's own models: the largest step, a broadcast, log-prob parity, and a restart."""

import math
import time
from collections.abc import AsyncIterator, Sequence
from statistics import fmean

import numpy as np

from raylrl.config.models import Sampling
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.records import Batch, Example, Request
from raylrl.rollout.rollouts import Rollouts
from raylrl.sync.layout import MAX_MEAN_GAP
from raylrl.sync.weight_sync import PROBE_TEXT
from raylrl.tasks.job import Job
from raylrl.training.batches import add_token_targets
from raylrl.training.policy import Policy

SAMPLED_TOKENS = 16
ORDINARY_IDS = (3, 256)  # Every vocabulary has them.


async def smoke(job: Job, policy: Policy, rollouts: Rollouts, items: Sequence[Item]) -> AsyncIterator[str]:
    """Says what each part found. The policy's learner and engines are up."""
    name, model = policy.name, job.settings.models[policy.name]
    await policy.reset_optimizer_and_reference()
    examples, started = _largest_examples(job, name, items), time.monotonic()
    if job.settings.has_token_advantages:
        outputs = await policy.learner.compute_logprobs(
            examples, minibatches=job.settings.batch.minibatches, with_reference=False
        )
        examples, started = add_token_targets(examples, outputs, job.settings, kl_coef=0), time.monotonic()
    for _ in range(2):  # The optimiser's state exists only from the second.
        await policy.learner.step(Batch("rl", examples, model.lr))
    seconds = (time.monotonic() - started) / 2
    yield f"{name}: a step on {len(examples)} sequences of {len(examples[0].ids)} tokens took {seconds:.1f} s"
    if not policy.has_engines:
        return

    await policy.sync_weights(1)
    yield f"{name}: {policy.sync.describe()}"
    gap = await parity(policy)
    yield f"{name}: sampled log-probs are within {gap:.2g} of the learner's, on average"

    started = time.monotonic()
    await rollouts.stop(name)
    await rollouts.start(name)
    await policy.sync_weights(1)
    gap = await parity(policy)
    yield f"{name}: the engines restarted in {time.monotonic() - started:.0f} s, and are again within {gap:.2g}"


def _largest_examples(job: Job, name: str, items: Sequence[Item]) -> list[Example]:
    """The longest prompt with replies of the whole budget: enough to fill two micro-batches on every worker."""
    model, chat = job.settings.models[name], job.chat(name)
    prompts = (it for item in items if (it := job.of(item.source).first_prompts(item.row).get(name)))
    longest = max(prompts, key=lambda prompt: sum(len(it["content"]) for it in prompt), default=None)
    reply = min(model.sampling.max_tokens, chat.max_length - 1)
    prompt = min(len(chat.encode_prompt(longest)) if longest else chat.max_length, chat.max_length - reply)
    count = 2 * model.learner.workers * max(math.floor(model.learner.micro_batch_tokens / (prompt + reply)), 1)
    rng = np.random.default_rng(0)  # Random ids share no prefix.
    sequences = (rng.integers(*ORDINARY_IDS, prompt + reply, np.int32) for _ in range(count))
    return [Example(ids, prompt, (-1.0) ** n, reward=n % 2, max_tokens=reply) for n, ids in enumerate(sequences)]


async def parity(policy: Policy) -> float:
    """The largest of the engines' mean gaps. A sync verifies a prefill, and this verifies decoding."""
    job = policy.job
    ids = job.chat(policy.name).encode_reply(PROBE_TEXT, finished=False)[:SAMPLED_TOKENS]
    request, gaps = Request(ids, 4, Sampling(max_tokens=SAMPLED_TOKENS), seed=0), []
    for index, engine in enumerate(policy.engines.serving()):
        role, differences = f"Engine {index} of {policy.name}", list[float]()
        async with policy.engines.turn():
            completions = await engine.stub("sync_s").generate(request)
        for it in completions:
            learned = (await policy.learner.call("probe", ids + it.token_ids))[len(ids) - 1 :]
            differences += np.abs(np.subtract(learned, it.logprobs)).tolist()
        gaps.append(fmean(differences))
        limit = job.settings.sync.max_gap or MAX_MEAN_GAP[policy.sync.layout.dtype]
        if not gaps[-1] <= limit:
            raise RunError(
                f"{role} samples with log-probs {gaps[-1]:.3g} from the learner's; sync.max_gap is {limit:g}."
            )
    return max(gaps)
