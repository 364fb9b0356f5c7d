"""Whole runs against judges, on the shared cluster."""

import json
import re
from itertools import pairwise

import pytest

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.judge import longer_wins
from tests.support.local import read_lines, real_data, write_lines
from tests.support.messages import lines_naming
from tests.support.reflection import play_every_part, reflection
from tests.support.runs import lines_of, samples_of, tiny

pytestmark = pytest.mark.usefixtures("cluster")

GRADED = """
import asyncio, os
from raylrl import Rubric, Task

class Graded(Task):
    async def rollout(self, row, ctx):
        (reply,) = await ctx.model("policy").sample(row["messages"])
        reply.reward = (await ctx.grade(reply, Rubric("Judge.", {"score": (0, 3)})))["score"]
        reply.metrics["process"] = os.getpid()
        return [reply]
"""
AGAINST_START = """
import math
from raylrl import Task

def margin(reply):  # Between the two likeliest tokens, whichever was drawn.
    return abs(2 * math.exp(reply.logprobs[0]) - 1)

class AgainstStart(Task):
    judges = ("policy@start",)

    def demonstrations(self, row):
        return {"policy": [[*row["messages"], {"role": "assistant", "content": "the patient"}]]}

    async def rollout(self, row, ctx):
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size)
        for reply in replies:
            reply.reward = len(reply.text)
        return replies

    async def evaluate(self, row, ctx):
        (ours,) = await ctx.model("policy").sample(row["messages"], max_tokens=1, top_k=2)
        (start,) = await ctx.model("policy@start").sample(row["messages"], max_tokens=1, top_k=2)
        ours.reward, ours.info = 0, {"ours": margin(ours), "start": margin(start)}
        return [ours]
"""


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A tiny model that mostly ends its turn within a few tokens."""
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[1, 0] = 0.6
    return save(model, tmp_path_factory.mktemp("terse"))


@pytest.mark.slow
def test_four_workers_share_one_quota_and_a_second_command_buys_nothing(raylrl, judge, llama, tmp_path):
    judge.script = lambda request: '{"score": 1}'
    (tmp_path / "graded.py").write_text(GRADED)
    lines = write_lines(tmp_path / "in", [{"messages": "hi", "replies": {"policy": [str(n)]}} for n in range(12)])
    words = f"task={tmp_path / 'graded.py'}", f"replies={lines}", f"models.judge.url={judge.url}", *tiny(llama)
    words = *words, f"verdicts={tmp_path / 'kept'}", "models.judge.requests_per_minute=300"
    scored = read_lines(raylrl("score", *words, "rollout.workers=4").out)
    assert len({line["parts"]["policy"][0]["process"] for line in scored}) == 4
    assert sum(later - earlier for earlier, later in pairwise(judge.times[1:])) > 10 * 0.2 - 0.3
    assert [line["rewards"] for line in read_lines(raylrl("score", *words).out)] == [{"policy": [1]}] * 12
    assert len(judge.requests) == 12


@pytest.mark.slow
def test_rlaif_trains_on_real_prompts_with_ties_refilled_and_reports_its_judge(raylrl, judge, terse, tmp_path):
    judge.has_n = True
    judge.script = lambda request: longer_wins(request) if len(str(request)) % 3 else r"\boxed{A}"
    data = f"data.train={real_data('rlaif/mt_bench_question.jsonl')}", "eval.max_rows=6"
    words = (
        "steps=3",
        "batch.prompts=6",
        "batch.refills=9",
        "models.policy.sampling.max_tokens=40",
        f"output={tmp_path}",
    )
    result = raylrl("run", "task=rlaif", *data, *tiny(terse), f"models.judge.url={judge.url}", *words)
    assert result.status == 0 and re.search(r"judge: \d+ calls", result.err), result.err
    _, steps, evaluations = lines_of(tmp_path)
    samples = samples_of(tmp_path / "samples")
    assert sum(not sample["dropped"] for sample in samples) == 3 * 6 * 2
    assert all(
        sample["reward"] == 0 and not sample["advantage"] for sample in samples if sample["dropped"] == "equal rewards"
    )
    assert sum(line.get("rows/refilled", 0) for line in steps) == len(samples) / 2 - 3 * 6 > 0
    assert all(line["policy/grad_norm"] > 0 and line["policy/entropy"] > 0 for line in steps)
    assert all(line["judge/length_reward_correlation"] > 0 and line["judge/failures"] == 0 for line in steps)
    assert evaluations[-1]["eval/reward"] == evaluations[-1]["eval/win_rate"]
    assert len(read_lines(tmp_path / "verdicts/judge.jsonl")) == len(judge.requests)


@pytest.mark.slow
@pytest.mark.long
def test_reflection_goes_from_profiles_through_a_warm_up_to_rl_and_its_benchmark_runs(raylrl, judge, tmp_path):
    judge.script = play_every_part
    base = save(tiny_model(), tmp_path / "base", corpus=reflection("Use bullets."))
    run = tmp_path / "run"
    users = write_lines(tmp_path / "users", [{"i": n, "persona": "A", "preferences": ["B"]} for n in range(4)])
    words = "task=reflection", f"models.judge.url={judge.url}", *tiny(base), "models.policy.sampling.max_tokens=64"
    training = "warmup.steps=40", "warmup.rows=1", "warmup.lr=1e-2", "models.policy.lora.rank=0", "steps=2"
    result = raylrl("run", *words, f"data.train={users}", *training, f"output={run}")
    assert result.status == 0 and lines_naming(result.err, "Prepared", "12 rows", "from 4"), result.err
    _, steps, evaluations = lines_of(run)
    assert evaluations[0]["eval/rows"] == 3
    assert sum(line["judge/calls"] + line["judge/reused"] for line in steps) > 8
    assert steps[0]["policy/format"] > 0 and steps[0]["replies/unscored"] == 0

    trained = f"models.policy.path={run / 'final/policy'}", f"models.agent.url={judge.url}"
    metrics = json.loads(raylrl("eval", *words, *trained, "eval.sampling.temperature=0").out)
    assert (metrics["eval/no_memory/user_effort"], metrics["eval/memory/user_effort"]) == pytest.approx((1, 1 / 3))


@pytest.mark.slow
@pytest.mark.long
def test_policy_at_start_is_the_policy_after_its_warm_up_in_the_run_and_in_a_later_eval(raylrl, llama, tmp_path):
    (tmp_path / "mine.py").write_text(AGAINST_START)
    rows = write_lines(tmp_path / "rows", [{"messages": f"a {n}"} for n in range(10)])
    run = tmp_path / "run"
    words = f"task={tmp_path / 'mine.py'}", f"data.train={rows}", "eval.max_rows=1"
    training = "warmup.steps=2", "warmup.lr=1e-2", "steps=2", "algo=dapo", "models.policy.lr=1e-2"
    assert raylrl("run", *words, *tiny(llama), *training, f"output={run}").status == 0
    assert raylrl("eval", *words, *tiny(run / "final/policy"), f"output={tmp_path / 'eval'}").status == 0
    samples = samples_of(run / "samples/eval") + samples_of(tmp_path / "eval/samples/eval")
    first, last, later = [sample["info"] for sample in samples]
    assert first["ours"] == pytest.approx(first["start"], abs=1e-4)
    assert last["ours"] != pytest.approx(last["start"], abs=1e-3)
    assert first["start"] == pytest.approx(last["start"], abs=1e-4) == later["start"]
