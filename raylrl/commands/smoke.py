"""The trials of `raylrl check --smoke`, which prove a cluster with the run's own models.

For one policy, they take the largest training step that the run could take, send the new weights from the learner to
the inference engines, compare the engines' log-probs with the learner's, and restart the engines.

A `Policy` is a model's *learner*, the processes that train it, with the *engines* that sample from it. `Rollouts`
starts and stops those engines, as one *pool*. A *job* is a task with its checked settings. An *item* is a training row
with its id and its source. `job.chat(NAME)` holds a model's tokenizer and chat template.
"""

import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from statistics import fmean

import numpy as np

from raylrl.config.models import Sampling
from raylrl.conversation.types import Message
from raylrl.data.items import Item
from raylrl.errors import RunError
from raylrl.records import Batch, Example, Request
from raylrl.rollout.rollouts import Rollouts
from raylrl.sync.layout import MAX_LOGPROB_GAP_BY_DTYPE
from raylrl.sync.weight_sync import PROBE_TEXT
from raylrl.tasks.job import Job
from raylrl.training.batches import with_token_advantages
from raylrl.training.policy import Policy

TRIAL_STEPS = 2  # The optimiser's state takes up its memory only from the second step on.
TRIAL_VERSION = 1  # The version number under which the engines get the trained weights.
MICRO_BATCHES_PER_WORKER = 2
# Made-up examples draw their token ids from this range, which every vocabulary has.
LOWEST_ORDINARY_ID = 3
END_OF_ORDINARY_IDS = 256
PARITY_TOKENS = 16  # The length of the prompt, and the greatest length of each reply, when log-probs are compared.
PARITY_REPLIES = 4


async def run_smoke_trials(job: Job, policy: Policy, rollouts: Rollouts, items: Sequence[Item]) -> AsyncIterator[str]:
    """Runs each trial, and yields a line on what it showed. The policy's learner and engines must be up."""
    name = policy.name
    await policy.reset_optimizer_and_reference()  # This also sends the engines the present weights, as version 0.
    examples = _largest_examples(job, name, items)
    step_s = await _time_training_step(job, policy, examples)
    yield f"{name}: a step on {len(examples)} sequences of {len(examples[0].ids)} tokens took {step_s:.1f} s"
    if not policy.has_engines:  # Nothing is sampled under SFT or DPO.
        return

    await policy.sync_weights(TRIAL_VERSION)
    yield f"{name}: {policy.sync.describe()}"
    gap = await check_logprob_gap(policy)
    yield f"{name}: sampled log-probs are within {gap:.2g} of the learner's, on average"

    restart_began = time.monotonic()
    await rollouts.stop_pool(name)
    await rollouts.start_pool(name)
    await policy.sync_weights(TRIAL_VERSION)
    gap = await check_logprob_gap(policy)
    restart_s = time.monotonic() - restart_began
    yield f"{name}: the engines restarted in {restart_s:.0f} s, and are again within {gap:.2g}"


async def _time_training_step(job: Job, policy: Policy, examples: list[Example]) -> float:
    """Trains the policy on `examples` for a few steps, and returns the mean seconds that a step took."""
    settings = job.settings
    if settings.has_token_advantages:  # PPO and REINFORCE++ compute each token's advantage from a forward pass.
        outputs = await policy.learner.compute_logprobs(
            examples, minibatches=settings.batch.minibatches, with_reference=False
        )
        # This gives each token its advantage. The trial skips the reference model, and so any KL penalty.
        examples = with_token_advantages(examples, outputs, settings, kl_coef=0)

    learning_rate = settings.models[policy.name].lr
    began = time.monotonic()
    for _ in range(TRIAL_STEPS):
        await policy.learner.step(Batch("rl", examples, learning_rate))
    return (time.monotonic() - began) / TRIAL_STEPS


def _largest_examples(job: Job, policy_name: str, items: Sequence[Item]) -> list[Example]:
    """Returns made-up examples that are as long as the longest prompt with the longest reply that is allowed.

    There are enough of them to fill two micro-batches on each of the learner's workers.
    """
    model = job.settings.models[policy_name]
    chat = job.chat(policy_name)
    reply_length = min(model.sampling.max_tokens, chat.max_length - 1)
    prompt_length = chat.max_length - reply_length
    longest_prompt = max(_first_prompts(job, policy_name, items), key=_count_characters, default=None)
    if longest_prompt:  # If the task does not state its prompts, any of them might fill the context.
        prompt_length = min(len(chat.encode_prompt(longest_prompt)), prompt_length)

    sequence_length = prompt_length + reply_length
    examples_per_micro_batch = max(math.floor(model.learner.micro_batch_tokens / sequence_length), 1)
    example_count = MICRO_BATCHES_PER_WORKER * model.learner.workers * examples_per_micro_batch

    # The learner computes a shared prefix only once, which would make the step smaller. Random ids share no prefix.
    rng = np.random.default_rng(0)
    examples = []
    for index in range(example_count):
        ids = rng.integers(LOWEST_ORDINARY_ID, END_OF_ORDINARY_IDS, size=sequence_length, dtype=np.int32)
        # The advantages and the rewards alternate, so that the step has a gradient.
        advantage = 1.0 if index % 2 == 0 else -1.0
        examples.append(Example(ids, prompt_length, advantage, reward=index % 2, max_tokens=reply_length))
    return examples


def _first_prompts(job: Job, policy_name: str, items: Sequence[Item]) -> Iterator[list[Message]]:
    """Yields the policy's first prompt for each row whose task states it."""
    for item in items:
        source_job = job.for_source(item.source)  # Each source of rows may have a task of its own.
        prompt = source_job.first_prompts(item.row).get(policy_name)
        if prompt:
            yield prompt


def _count_characters(prompt: list[Message]) -> int:
    return sum(len(message["content"]) for message in prompt)


async def check_logprob_gap(policy: Policy) -> float:
    """Samples from each engine, and returns the largest of their gaps. Raises if a gap is above the limit.

    An engine's *gap* is the mean absolute difference between its log-probs of the tokens that it sampled and the
    learner's log-probs of those tokens. A weight sync verifies only the engine's prefill, and this verifies decoding.
    """
    job = policy.job
    # Any fixed text will do as the prompt.
    prompt_ids = job.chat(policy.name).encode_reply(PROBE_TEXT, add_stop_token=False)[:PARITY_TOKENS]
    request = Request(prompt_ids, n=PARITY_REPLIES, sampling=Sampling(max_tokens=PARITY_TOKENS), seed=0)
    gaps = []
    for index, engine in enumerate(policy.engines.serving_replicas()):
        async with policy.engines.turn():  # Engines that share GPUs with the learner are awake only in this block.
            engine_with_deadline = engine.stub(timeout_key="sync_s")  # Its calls time out after timeouts.sync_s.
            completions = await engine_with_deadline.generate(request)

        differences: list[float] = []
        for completion in completions:
            # The learner returns the log-prob of each token after the first.
            sequence_logprobs = await policy.learner.call("sequence_logprobs", prompt_ids + completion.token_ids)
            learner_logprobs = sequence_logprobs[len(prompt_ids) - 1 :]
            differences += np.abs(np.subtract(learner_logprobs, completion.logprobs)).tolist()

        gap = fmean(differences)
        limit = job.settings.sync.max_gap or MAX_LOGPROB_GAP_BY_DTYPE[policy.sync.layout.dtype]
        if math.isnan(gap) or gap > limit:
            raise RunError(
                f"Engine {index} of {policy.name} samples with log-probs {gap:.3g} from the learner's; "
                f"sync.max_gap is {limit:g}."
            )
        gaps.append(gap)
    return max(gaps)
