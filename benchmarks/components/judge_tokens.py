"""How many tokens does a hosted judge compute in one step of Learn2Ask?

    python benchmarks/judge_tokens.py DIALOGUES.jsonl REPLIES.json [--replicas 1 2 4 8] [--distinct 5 3 1]

The task, its prompts, its calls and their routing are the product's. So are the rows, cut from the raw logs in
DIALOGUES. The policy's replies are sampled once, from --model, and kept in REPLIES, so that another checkout on
PYTHONPATH can be counted on the same ones. With --distinct N, a group repeats its first N, as a sharper policy would.

The judge is scripted, as is the extraction of each row's reference. Each replica has a prefix cache like vLLM's, which
starts empty and never fills. Each line that is printed has:

    judged      replies that need a verdict, of which `equal` repeat another of their group
    prompt      prompt tokens that were sent, less those that a cache held
    generated   the verdicts' tokens
    busiest     the sum of both on the replica that had most, which a synchronous step waits for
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

from raylrl.commands.arguments import load_job
from raylrl.data.items import Item
from raylrl.records import Completion, Reply, TokenSequence, derive_seed, digest
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.in_process import LocalPools
from raylrl.rollout.pool_client import PoolClient
from raylrl.rollout.worker import RolloutWorker
from raylrl.tasks.learn2ask.preparation import later_answers

BLOCK_TOKENS = 16  # vLLM's default on a GPU.
FACTS, WORDS_IN_FACT = 6, 3  # As in the one labelled row that the paper's authors have published.
VERDICT_S = 0.05
REASONS = (
    "The doctor's last line holds a single question, and the options that it lists do not make it two. It asks about "
    "the patient's complaint, which is close to an item in the reference, but it does not ask for that item directly."
)


class PrefixCache:
    """vLLM caches a block as it schedules it, so requests that arrive together share it too."""

    def __init__(self, block_tokens):
        self._block_tokens, self._root = block_tokens, {}

    def computed(self, ids):
        """Only whole blocks are cached, and the last token is always computed, for its logits."""
        node, cached = self._root, 0
        for end in range(self._block_tokens, len(ids) + 1, self._block_tokens):
            block = tuple(ids[end - self._block_tokens : end])
            cached = end if block in node and end < len(ids) else cached
            node = node.setdefault(block, {})
        return len(ids) - cached


class ScriptedReplica:
    """It stands for both a `Replica` and its actor, so that the real balancer routes to it without Ray."""

    def __init__(self, number, chat):
        self.number, self.actor, self._chat = number, self, chat
        self.serve = self.progress = SimpleNamespace(remote=self._generate)
        self.requests = []
        """The ids of each prompt and of its verdict."""

    async def wait(self, work, *deadline):
        return await work

    async def _generate(self, method, request):
        draw = random.Random(derive_seed(request.prompt_ids))
        scores = "".join(f"\n<{it}>{draw.choice([0.0, 0.5, 1.0])}</{it}>" for it in ("format_score", "content_score"))
        ids = self._chat.encode_reply(f"<think>{REASONS}</think>{scores}")
        self.requests.append((request.prompt_ids, ids))
        await asyncio.sleep(VERDICT_S)
        return [Completion("stop", TokenSequence(ids))]


def tokens_computed(requests, block_tokens):
    cache = PrefixCache(block_tokens)
    return sum(cache.computed(prompt) for prompt, _ in requests), sum(len(verdict) for _, verdict in requests)


class Extractor:
    """The `ctx` of `prepare`. Its judge takes the first words of the patient's next answers for facts."""

    def model(self, name):
        return self

    def count(self, name):
        pass

    async def sample(self, messages, **sampling):
        lines = (it.partition(": ") for it in messages[-1]["content"].splitlines())
        answers = later_answers([{"role": role, "content": text} for role, _, text in lines])
        facts = [f"symptom: {' '.join(it.split()[:WORDS_IN_FACT])}" for it in answers[:FACTS]]
        return [Reply("judge", json.dumps(facts), "stop")]


async def rows_of_a_step(job, dialogues):
    logs = [job.task.validate(json.loads(line)) for line in dialogues.read_text().splitlines()]
    rows = [row for log in logs for row in await job.task.prepare(log, Extractor())]
    return random.Random(0).sample(rows, min(job.settings.batch.prompts, len(rows)))


async def sampled_replies(job, rows):
    pools = LocalPools(job)

    async def group_of(row):
        ctx = EpisodeContext(job, pools, row["cid"])
        replies = await ctx.model("policy").sample(job.task.first_prompts(row)["policy"], ctx.group_size)
        return row["cid"], [it.text for it in replies]

    return dict(await asyncio.gather(*map(group_of, rows)))


async def count_step(job, rows, groups, replica_count):
    worker = RolloutWorker(job.spec, PoolClient(job.settings))
    worker.job.adopt_chats({"judge": job.chat("judge")})
    replicas = [ScriptedReplica(number, job.chat("judge")) for number in range(replica_count)]
    worker.pools.heartbeat(0, {"judge": replicas}, False)

    async def scored(row, texts):
        given = {"policy": [Reply("policy", it, "stop") for it in texts]}
        return (await worker.score(Item(row["cid"], row), given))["policy"]

    step = await asyncio.gather(*map(scored, rows, groups))
    assert not any(reply.judge_failure for group in step for reply in group)
    prompt, generated = zip(*(tokens_computed(it.requests, BLOCK_TOKENS) for it in replicas), strict=True)
    requests = [request for it in replicas for request in it.requests]
    judged = [[" ".join(it.text.split()) for it in group if it.verdict] for group in step]
    return {
        "judged": sum(map(len, judged)),
        "equal": sum(len(it) - len(set(it)) for it in judged),
        "calls": len(requests),
        "sent": sum(len(ids) for ids, _ in requests),
        "prompt": sum(prompt),
        "generated": sum(generated),
        "total": sum(prompt + generated),
        "busiest": max(map(sum, zip(prompt, generated, strict=True))),
        "floor": sum(tokens_computed({tuple(ids): verdict for ids, verdict in requests}.items(), 1)),
        "skippable": sum(len(set(it)) == 1 for it in judged),
        "rewards": digest([[it.reward for it in group] for group in step])[:8],
    }


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dialogues", type=Path)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="also the judge's tokenizer")
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--distinct", type=int, nargs="+", default=[5])
    arguments = parser.parse_args()
    words = ["task=learn2ask", "profile=cpu", "batch.prompts=64", "models.policy.sampling.max_tokens=32"]
    job = load_job([*words, *(f"models.{it}.path={arguments.model}" for it in ("policy", "judge"))], lambda: 0)
    rows = await rows_of_a_step(job, arguments.dialogues)
    if not arguments.replies.exists():
        arguments.replies.write_text(json.dumps(await sampled_replies(job, rows)))
    sampled = json.loads(arguments.replies.read_text())
    for distinct in arguments.distinct:
        groups = [[sampled[row["cid"]][it % distinct] for it in range(job.settings.batch.group_size)] for row in rows]
        for replicas in arguments.replicas:
            counts = await count_step(job, rows, groups, replicas)
            print(json.dumps({"distinct": distinct, "replicas": replicas} | counts))


if __name__ == "__main__":
    asyncio.run(main())
