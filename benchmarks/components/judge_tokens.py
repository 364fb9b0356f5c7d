"""Counts the tokens that a hosted judge computes in one step of Learn2Ask.

    python -m benchmarks.judge_tokens DIALOGUES.jsonl REPLIES.json [--replicas 1 2 4 8] [--distinct 5 3 1]

The task, its prompts, its calls and their routing to the judge's replicas are raylrl's own. So is the cutting of rows
from the raw logs in DIALOGUES. The policy's replies are sampled once, from --model, and kept in REPLIES, so that
another checkout can be counted on the same replies. With --distinct N, a group repeats its first N replies, as a
sharper policy would.

The judge is scripted, as is the extraction of each row's reference. Each replica has a prefix cache like vLLM's, which
starts empty and never fills. Each line that is printed has:

    judged      replies that need a verdict, of which `equal` repeat another of their group
    calls       requests that reached the judge, which had `sent` prompt tokens
    prompt      prompt tokens that were sent, less those that a cache held
    generated   the verdicts' tokens
    total       the sum of `prompt` and `generated`
    busiest     that sum on the replica that had most, which a synchronous step waits for
    floor       that sum for one replica that computes no prefix and no verdict twice
    skippable   calls that could not change an advantage: standardised, a group's only question leads whatever it scores
    rewards     a digest of every reply's reward. Each verdict follows from its prompt, so it must never change
"""

import argparse
import asyncio
import json
import random
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from raylrl.commands.arguments import load_job
from raylrl.data.items import Item
from raylrl.records import Completion, Reply, TokenSequence, derive_seed, digest
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.in_process import LocalPools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.worker import RolloutWorker
from raylrl.tasks.learn2ask.preparation import patient_messages

BLOCK_TOKENS = 16  # vLLM's default on a GPU.
# These two are as in the one labelled row that the paper's authors have published.
FACTS_PER_ROW = 6
WORDS_PER_FACT = 3
VERDICT_S = 0.05
REASONS = (
    "The doctor's last line holds a single question, and the options that it lists do not make it two. It asks about "
    "the patient's complaint, which is close to an item in the reference, but it does not ask for that item directly."
)


class JudgeCall(NamedTuple):
    prompt_ids: list[int]
    verdict_ids: list[int]


class PrefixCache:
    """A model of vLLM's prefix cache. vLLM caches a block as it schedules it, so simultaneous requests share it too."""

    def __init__(self, block_tokens):
        self._block_tokens = block_tokens
        self._root = {}  # A tree of dictionaries. Each maps a block of tokens to the dictionary of the blocks after it.

    def computed(self, ids):
        """Adds a prompt to the cache, and returns how many of its tokens had to be computed.

        Only whole blocks are cached, and the last token is always computed, for its logits.
        """
        node = self._root
        cached_tokens = 0
        for block_end in range(self._block_tokens, len(ids) + 1, self._block_tokens):
            block = tuple(ids[block_end - self._block_tokens : block_end])
            if block in node and block_end < len(ids):
                cached_tokens = block_end
            node = node.setdefault(block, {})
        return len(ids) - cached_tokens


class ScriptedReplica:
    """One replica of the judge. It poses as a `Replica` and as its Ray actor, so that raylrl can route calls to it."""

    def __init__(self, number, chat):
        self.number = number
        self.calls = []
        self._chat = chat
        # raylrl calls `actor.serve.remote(...)`. It only hands `actor.progress.remote` on to `wait`, which ignores it.
        self.actor = self
        self.serve = SimpleNamespace(remote=self._generate)
        self.progress = SimpleNamespace(remote=None)

    async def wait(self, pending_call, *deadline, **options):
        return await pending_call

    async def _generate(self, method, request):
        """Returns a verdict whose scores are random, but always the same for the same prompt."""
        rng = random.Random(derive_seed(request.prompt_ids))
        verdict = f"<think>{REASONS}</think>"
        for tag in ("format_score", "content_score"):
            verdict += f"\n<{tag}>{rng.choice([0.0, 0.5, 1.0])}</{tag}>"
        verdict_ids = self._chat.encode_reply(verdict)
        self.calls.append(JudgeCall(request.prompt_ids, verdict_ids))
        await asyncio.sleep(VERDICT_S)
        return [Completion(finish_reason="stop", tokens=TokenSequence(verdict_ids))]


class ScriptedExtraction:
    """Poses as the `ctx` of Learn2Ask's `prepare`, and as the judge that it asks for the facts in a consultation."""

    def model(self, name):
        return self

    def count(self, name):
        pass

    async def sample(self, messages, **sampling):
        """Returns a list of facts, each of which is the first words of one of the patient's answers."""
        consultation = []
        for line in messages[-1]["content"].splitlines():  # The task quotes each turn as "ROLE: TEXT".
            role, _, text = line.partition(": ")
            consultation.append({"role": role, "content": text})
        facts = []
        for answer in patient_messages(consultation)[:FACTS_PER_ROW]:
            first_words = answer.split()[:WORDS_PER_FACT]
            facts.append(f"symptom: {' '.join(first_words)}")
        return [Reply("judge", json.dumps(facts), finish_reason="stop")]


async def rows_of_a_step(job, dialogues_file):
    """Has the task cut all dialogues into rows, and returns a random batch of those."""
    rows = []
    for line in dialogues_file.read_text().splitlines():
        dialogue = job.task.validate(json.loads(line))
        rows += await job.task.prepare(dialogue, ScriptedExtraction())
    return random.Random(0).sample(rows, min(job.settings.batch.prompts, len(rows)))


async def sample_replies(job, rows):
    """Returns the texts of a group of the real policy's replies for each row, by the row's id, which is its `cid`."""
    pools = LocalPools(job)  # This runs the policy in the present process.

    async def sample_group(row):
        ctx = EpisodeContext(job, pools, episode_id=row["cid"])
        prompt = job.task.first_prompts(row)["policy"]
        replies = await ctx.model("policy").sample(prompt, n=ctx.group_size)
        return [reply.text for reply in replies]

    groups = await asyncio.gather(*(sample_group(row) for row in rows))
    return {row["cid"]: texts for row, texts in zip(rows, groups, strict=True)}


async def score_step(job, rows, groups, replicas):
    """Has a real rollout worker score each row's group of texts, with the `replicas` as its judge. Returns replies."""
    worker = RolloutWorker(job.spec, PoolClient(job.settings))
    worker.job.adopt_chats({"judge": job.chat("judge")})
    # In a run, the driver's heartbeat tells a worker which replicas each model has.
    worker.pools.heartbeat(roster_version=0, roster={"judge": replicas}, with_busy_spans=False)

    async def score_group(row, texts):
        replies = [Reply("policy", text, finish_reason="stop") for text in texts]
        scored_by_model = await worker.score(Item(row["cid"], row), {"policy": replies})
        return scored_by_model["policy"]

    return await asyncio.gather(*(score_group(row, texts) for row, texts in zip(rows, groups, strict=True)))


def computed_prompt_tokens(calls, block_tokens):
    """Returns how many prompt tokens one replica with an empty cache computes for these calls."""
    cache = PrefixCache(block_tokens)
    return sum(cache.computed(call.prompt_ids) for call in calls)


def generated_tokens(calls):
    return sum(len(call.verdict_ids) for call in calls)


async def count_step(job, rows, groups, replica_count):
    """Returns the figures that this file's docstring lists. `groups` has the texts of the replies to each row."""
    replicas = [ScriptedReplica(number, job.chat("judge")) for number in range(replica_count)]
    scored_groups = await score_step(job, rows, groups, replicas)

    judged_groups = []  # For each group, the texts that got a verdict, with their white space made uniform.
    rewards = []
    for replies in scored_groups:
        assert not any(reply.judge_failure for reply in replies)
        judged_groups.append([" ".join(reply.text.split()) for reply in replies if reply.verdict])
        rewards.append([reply.reward for reply in replies])

    calls = []
    total_by_replica = []
    for replica in replicas:
        calls += replica.calls
        total_by_replica.append(computed_prompt_tokens(replica.calls, BLOCK_TOKENS) + generated_tokens(replica.calls))
    call_by_prompt = {tuple(call.prompt_ids): call for call in calls}
    distinct_calls = list(call_by_prompt.values())

    return {
        "judged": sum(len(texts) for texts in judged_groups),
        "equal": sum(len(texts) - len(set(texts)) for texts in judged_groups),
        "calls": len(calls),
        "sent": sum(len(call.prompt_ids) for call in calls),
        "prompt": sum(total_by_replica) - generated_tokens(calls),
        "generated": generated_tokens(calls),
        "total": sum(total_by_replica),
        "busiest": max(total_by_replica),
        "floor": computed_prompt_tokens(distinct_calls, block_tokens=1) + generated_tokens(distinct_calls),
        "skippable": sum(len(set(texts)) == 1 for texts in judged_groups),
        "rewards": digest(rewards)[:8],
    }


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dialogues", type=Path)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="also the judge's tokenizer")
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--distinct", type=int, nargs="+", default=[5])
    arguments = parser.parse_args()

    settings = ["task=learn2ask", "profile=cpu", "batch.prompts=64", "models.policy.sampling.max_tokens=32"]
    settings += [f"models.policy.path={arguments.model}", f"models.judge.path={arguments.model}"]
    job = load_job(settings, count_gpus=lambda: 0)
    rows = await rows_of_a_step(job, arguments.dialogues)
    if not arguments.replies.exists():
        arguments.replies.write_text(json.dumps(await sample_replies(job, rows)))
    texts_by_row_id = json.loads(arguments.replies.read_text())

    for distinct in arguments.distinct:
        groups = []
        for row in rows:
            texts = texts_by_row_id[row["cid"]]
            groups.append([texts[index % distinct] for index in range(job.settings.batch.group_size)])
        for replica_count in arguments.replicas:
            counts = await count_step(job, rows, groups, replica_count)
            print(json.dumps({"distinct": distinct, "replicas": replica_count, **counts}))


if __name__ == "__main__":
    asyncio.run(main())
