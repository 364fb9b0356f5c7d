"""Whole runs whose roles take turns, against runs whose roles do not."""

import asyncio
from collections import Counter

import pytest
import ray

from raylrl.cluster.replica import Replica
from raylrl.learner.group import LearnerGroup
from tests.support.local import write_lines
from tests.support.runs import lines_of, samples_of, tiny

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow, pytest.mark.timeout(1200)]
LONG, LONG_VLLM = [pytest.mark.long], [pytest.mark.long, pytest.mark.vllm]
VLLM = "engine=vllm", "max_model_len=2048", "engine_kwargs.kv_cache_memory_bytes=32000000"
TASK = """
from raylrl import Task


class Judged(Task):
    judges = ("judge",)

    async def rollout(self, row, ctx):
        tokens = dict(min_tokens=row["tokens"], max_tokens=row["tokens"])
        replies = await ctx.model("policy").sample(row["messages"], n=ctx.group_size, **tokens)
        verdicts = await ctx.model("judge").sample(replies[0].text[:20] + "?", n=len(replies))
        for reply, verdict in zip(replies, verdicts):
            reply.reward = (sum(verdict.token_ids) + reply.token_ids[0]) % 5
        return replies
"""


def grpo(model, folder, steps, tokens=lambda row: 6):
    (folder / "task.py").write_text(TASK)
    rows = [{"messages": f"question {n}", "tokens": tokens(n)} for n in range(2 * steps)]
    data = f"task={folder / 'task.py'}", f"data.train={write_lines(folder / 'rows.jsonl', rows)}", "eval.every=0"
    words = f"steps={steps}", "batch={prompts: 2, group_size: 3}", "models.policy.lr=1e-3", "sync.bucket_mb=0.03"
    return *data, *words, *tiny(model), *tiny(model, "judge"), "kl.coef=0.1", "checkpoint.every=1"


def ppo(model):
    models = *tiny(model, "coder"), *tiny(model, "describer"), f"models.reward.path={model}"
    stages = "warmup.steps=2", "reward_model={max_rows: 6, pairs: 2, epochs: 1}", "steps=2", "batch.passes=2"
    return "task=text2chart", *models, *stages, "batch.prompts=3", "eval.every=2", "eval.max_rows=3"


def final_weights(raylrl, output, *words):
    result = raylrl("run", *words, "deterministic=true", "staleness=0", f"output={output}")
    assert result.status == 0, result.err
    for line in lines_of(output)[1]:
        assert any(value for key, value in line.items() if key.endswith("/grad_norm"))
    return {file.parent.name: file.read_bytes() for file in output.glob("final/*/*.safetensors")}, result.err


@pytest.mark.parametrize(
    ("algo", "sizes", "way"),
    [
        ("grpo", (), "by IPC,"),
        pytest.param("grpo", ("learner.workers=2", "learner.zero=3", "replicas=3"), "by IPC and by broad", marks=LONG),
        pytest.param("grpo", VLLM, "by IPC,", marks=LONG_VLLM),
        pytest.param("ppo", (), "object store", marks=LONG),
        pytest.param("ppo", VLLM, "object store", marks=LONG_VLLM),
    ],
)
def test_turns_change_no_weight(raylrl, llama, tmp_path, algo, sizes, way):
    if algo == "grpo":
        words = grpo(llama, tmp_path, 3)
        policies = ["policy"]
    else:
        words = ppo(llama)
        policies = ["coder", "describer"]
    words = *words, *(f"models.{name}.{size}" for name in policies for size in sizes)
    in_turns, stderr = final_weights(raylrl, tmp_path / "turns", *words, "colocate=true")
    assert way in stderr and sorted(in_turns) == policies
    assert in_turns == final_weights(raylrl, tmp_path / "apart", *words, "colocate=false")[0]


@pytest.mark.long
def test_a_step_does_not_wait_for_a_later_ones_long_reply_which_goes_on_under_the_new_weights(raylrl, llama, tmp_path):
    words = grpo(llama, tmp_path, 8, tokens=lambda row: 1900 if row < 2 else 6)
    result = raylrl("run", *words, "colocate=true", "staleness=2", f"output={tmp_path / 'run'}")
    assert result.status == 0, result.err
    samples = samples_of(tmp_path / "run/samples")
    steps = lines_of(tmp_path / "run")[1]
    assert len(samples) == 8 * 2 * 3 and not any(sample.get("dropped") for sample in samples)
    assert max(line["policy/staleness_max"] for line in steps) == 2
    assert any(len(sample["versions"]) > 1 for sample in samples), [
        (sample["step"], sample["versions"]) for sample in samples
    ]


ENGINE_PHASES = ["sleep", "wake", "listen in a sync", "receive in a sync", "verify in a sync", "sampling"]
IN_ENGINES = [*(("of policy", phase) for phase in ENGINE_PHASES), ("of judge", "wake"), ("of judge", "sleep")]
IN_LEARNER = [("learner", phase) for phase in ("wake", "step", "sleep", "hand_over")]


@pytest.mark.parametrize("kills", [pytest.param(IN_ENGINES, marks=LONG), pytest.param(IN_LEARNER, marks=LONG)])
def test_a_role_that_is_killed_in_any_phase_of_a_turn_costs_no_row(raylrl, llama, tmp_path, monkeypatch, kills):
    """One kill in each step from the second on, as the driver begins to wait for that phase."""
    steps = len(kills) + 3
    waiting = list(kills)
    stepped = Counter()
    words = *grpo(llama, tmp_path, steps), "colocate=true"
    expected, _ = final_weights(raylrl, tmp_path / "unbroken", *words)
    engine_wait, learner_answer = Replica.wait, LearnerGroup._answer

    def is_due(role, phase):
        if waiting and waiting[0][0] in role and waiting[0][1] == phase and stepped["since a kill"]:
            stepped.clear()
            return waiting.pop(0)

    async def wait(replica, work, timeout_key, request="", progress=None):
        if is_due(replica.role, request):
            ray.kill(replica.actor)
        answer = await engine_wait(replica, work, timeout_key, request, progress)
        if request == "verify in a sync" and is_due(replica.role, "sampling"):
            asyncio.get_running_loop().call_later(0.4, ray.kill, replica.actor)
        return answer

    async def answer(learner, timeout_key, request):
        if is_due(learner.role, request):
            ray.kill(next(iter(learner._workers)))
        found = await learner_answer(learner, timeout_key, request)
        stepped["since a kill"] += request == "save"
        return found

    monkeypatch.setattr(Replica, "wait", wait)
    monkeypatch.setattr(LearnerGroup, "_answer", answer)
    found, stderr = final_weights(raylrl, tmp_path / "killed", *words, "recovery.retries=5")
    assert not waiting
    assert stderr.count("It is being replaced") + stderr.count("start again from") >= len(kills)
    assert ("learners start again" in stderr) == (kills is IN_LEARNER)
    assert found == expected
    assert samples_of(tmp_path / "killed/samples") == samples_of(tmp_path / "unbroken/samples")
