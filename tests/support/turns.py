"""For trajectories: a policy whose words a test dictates, and the gap between a real one's and the learner's."""

import numpy as np
from transformers import AutoModelForCausalLM

from raylrl.actors.stop_strings import StopStrings
from raylrl.commands.selftest.tiny import EOS, TEMPLATE
from raylrl.learner.logprobs import LogProbModel
from raylrl.records import SAMPLER_LOGPROBS, Completion, TokenSequence
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.pool_client import PoolClient
from raylrl.training.batches import chains_of, example_of
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import gap

REWRITING = TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content[-1:] if m.role == 'assistant' and not loop.last else m.content }}"
)


def dictated(folder, *turns, words=()):
    """A context whose policy writes `turns`, in order, as far as its budget goes. An exception is raised instead."""
    job = job_of(f"models.policy.path={folder}", "models.policy.sampling.max_tokens=200", *words, task=PLAIN_TASK)
    left = list(turns)

    def complete(budget):
        text = left.pop(0)
        if isinstance(text, Exception):
            raise text
        ids = job.chat("policy").encode_reply(text)
        tokens = TokenSequence(ids, {SAMPLER_LOGPROBS: [-1.0] * len(ids)}, versions=[0], version_starts=[0])
        return Completion("stop" if len(ids) <= budget else "length", tokens.first(budget))

    class Dictation(PoolClient):
        async def call(self, pool, method, arguments, **routing):
            (request,) = arguments
            stop = StopStrings(request.stop, job.chat("policy").decode)
            return [stop.cut_after_first(complete(request.sampling.max_tokens)) for _ in range(request.n)]

    return EpisodeContext(job, Dictation(job.settings), "1-0")


def logprob_gap(folder, replies):
    """Over every token of every turn, packed as the learner packs them."""
    for reply in replies:
        reply.reward = reply.reward or 0.0
    examples = [example_of(reply, chain) for reply in replies for chain in chains_of(reply)]
    assert sum(example.trained_tokens for example in examples) == sum(reply.sampled_tokens for reply in replies)
    module = LogProbModel(AutoModelForCausalLM.from_pretrained(folder), [EOS])
    sampler_logprobs = np.concatenate([example.arrays[SAMPLER_LOGPROBS] for example in examples])
    return gap(module(module.pack_examples(examples))[0], sampler_logprobs)


def stop_string_in(ids, decode):
    """A string of several tokens from the first half of a sample, and how many tokens it takes to first say it."""
    texts = [decode(ids[:count]) for count in range(len(ids) // 2)]
    stop = next(text[-2:] for text in texts[8:] if text[-2:].isascii())
    return stop, next(count for count, text in enumerate(texts) if stop in text)
