"""Whole runs, on the shared cluster."""

import json
from statistics import fmean

import pytest
import scipy.stats
import torch
import yaml
from transformers import AutoModelForCausalLM

from raylrl.commands.selftest.tiny import tiny_model
from tests.support.judge import Answer, verdict
from tests.support.local import read_lines, real_data, said, write_lines
from tests.support.messages import lines_naming
from tests.support.runs import events_in, lines_of, samples_of, tiny

pytestmark = pytest.mark.usefixtures("cluster")


def is_unchanged(folder):
    final = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return all(torch.equal(tensor, final[name]) for name, tensor in tiny_model().state_dict().items())


@pytest.mark.slow
def test_a_users_task_learns_with_overlap_and_eval_reproduces_its_last_figure(raylrl, llama, tmp_path):
    run = tmp_path / "run"
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"question {n}"} for n in range(100)])
    data = "task=examples/brevity.py", f"data.train={rows}", "data.eval_fraction=0.5"
    words = "steps=20", "staleness=1", "sync.every=2", "models.policy.lr=1e-2", "kl.coef=0.01", "eval.every=8"
    result = raylrl("run", *data, *tiny(llama), *words, "timeline=true", f"output={run}")
    assert (result.status, result.out) == (0, f"{run}\n") and "step 20/20" in result.err

    _, steps, evaluations = lines_of(run)
    first, last = evaluations[0], evaluations[-1]
    assert [line["step"] for line in steps] == list(range(1, 21))
    assert [line["step"] for line in evaluations] == [0, 8, 16, 20]
    assert last["eval/reward"] - first["eval/reward"] > 2 * max(first["eval/reward_stderr"], last["eval/reward_stderr"])
    assert max(line["policy/staleness_max"] for line in steps) == 2
    assert steps[0]["policy/logprob_gap"] < 1e-4 < steps[1]["policy/logprob_gap"]
    assert steps[0]["policy/kl"] == 0 < steps[1]["policy/kl"]

    events = events_in(run / "timeline.json")
    learning_s = {event["args"]["step"]: event["dur"] / 1e6 for event in events if event["name"] == "Learning"}
    assert learning_s == pytest.approx({line["step"]: line["time/learn_s"] for line in steps}, abs=0.1)
    assert any(event["tid"] == "policy 0" for event in events)
    assert min(line["time/idle/policy"] for line in steps) < 1

    trained = samples_of(run / "samples")
    held_out = read_lines(run / "samples/eval/step-000000.jsonl")
    rewards = [sample["reward"] for sample in held_out]
    assert (first["eval/reward"], first["eval/reward_stderr"]) == pytest.approx(
        (fmean(rewards), scipy.stats.sem(rewards))
    )
    assert len(trained) == 20 * 8 * 5
    assert not {sample["row_id"] for sample in trained} & {sample["row_id"] for sample in held_out}
    assert all(sample["reward"] == -len(sample["text"]) / 100 for sample in trained)
    assert steps[0]["policy/reward"] == pytest.approx(
        fmean(sample["reward"] for sample in trained if sample["step"] == 1)
    )
    assert yaml.safe_load((run / "config.yaml").read_text())["staleness"] == 1

    again = raylrl("eval", *data[:2], *tiny(run / "final/policy"))  # It holds out the run's share, unasked.
    assert json.loads(again.out)["eval/reward"] == pytest.approx(last["eval/reward"], abs=0.005)


@pytest.mark.slow
@pytest.mark.long
def test_raw_logs_are_prepared_once_and_a_remote_judges_verdicts_are_trained_on(
    raylrl, llama, judge, tmp_path, monkeypatch
):
    def script(request):
        system, user = (message["content"] for message in request["messages"])
        return verdict(1.0, len(user) % 3 / 2) if "content_score" in system else '["symptom: cough"]'

    judge.script = script
    monkeypatch.setenv("JUDGE_KEY", "sk-canary")
    logs = [{"session_id": n, "messages": said(f"cough {n}", "Dry?", "Yes", "Rest.")} for n in range(10)]
    run = tmp_path / "run"
    raw = write_lines(tmp_path / "raw.jsonl", [*logs, {"session_id": 10}])
    words = "task=learn2ask", f"data.train={raw}", f"models.judge.url={judge.url}", "models.judge.api_key_env=JUDGE_KEY"
    words = *words, *tiny(llama), "data.on_bad_row=skip"
    result = raylrl("run", *words, "steps=2", "warmup.steps=2", f"output={run}")
    assert result.status == 0
    assert lines_naming(result.err, "Prepared", "20 rows", "from 10")
    assert "no LLM judge" not in result.err

    warmup, steps, evaluations = lines_of(run)
    assert [set(line) & {"step", "warmup_step"} for line in warmup] == [{"warmup_step"}] * 2
    assert [line["replies/unscored"] for line in steps] == [0, 0]
    assert "eval/decision_accuracy" in evaluations[-1]
    judged = [sample for sample in samples_of(run / "samples") if sample["verdict"]]
    assert all(sample["verdict"] == verdict(1.0, (sample["reward"] - 2) / 2) for sample in judged)
    assert any(sample["advantage"] for sample in judged)
    assert all(line["policy/grad_norm"] > 0 for line in steps)
    record = json.loads((run / "run.json").read_text())
    assert (record["format"], record["rows_train"], record["rows_eval"], record["rows_skipped"]) == (1, 18, 2, 1)
    assert set(judge.keys) == {"Bearer sk-canary"}
    assert not any(b"sk-canary" in file.read_bytes() for file in run.rglob("*") if file.is_file())

    judge.requests.clear()
    again = raylrl("eval", *words, "train_mode=Rs")
    assert again.status == 0
    assert "Taken from" in again.err
    assert all("content_score" in str(request) for request in judge.requests)


@pytest.mark.slow
def test_a_dead_or_useless_judge_changes_no_weights_and_ends_the_run(raylrl, llama, judge, tmp_path):
    answers = iter([verdict()])  # For the trial, with which a new run begins.
    judge.script = lambda request: next(answers, Answer("on fire", status=500))
    words = f"models.judge.url={judge.url}", "models.judge.retries=0", "judge_outage_s=2", "warmup.steps=0"
    # Weight decay would move the weights in any optimiser step, even one without a gradient.
    words = *words, "models.policy.weight_decay=1", "eval.every=0"
    result = raylrl("run", "task=learn2ask", *tiny(llama), *words, f"output={tmp_path}")
    assert result.status == 1
    assert lines_naming(result.err, "judge", "down", "2 s", "judge_outage_s", "on fire")
    assert not (tmp_path / "metrics.jsonl").exists()
    assert is_unchanged(raylrl("export", tmp_path).out.strip())

    judge.script = lambda request: "I would rather not say."  # It is up again, and of no more use.
    result = raylrl("run", "task=learn2ask", *tiny(llama), *words, "judge_outage_steps=2", f"output={tmp_path}")
    assert result.status == 1 and lines_naming(result.err, "2 steps", "no update")
    assert raylrl("export", tmp_path).out.endswith("step-000000/policy\n")
    assert is_unchanged(tmp_path / "exports/step-000000/policy")
    steps = lines_of(tmp_path)[1]
    assert {sample["dropped"] for sample in samples_of(tmp_path / "samples")} == {"unscored", "judge outage"}
    assert len(steps) == 2
    assert all(0 < line["judge/failures"] / 3 == line["replies/unscored"] < line["replies/total"] for line in steps)


@pytest.mark.slow
@pytest.mark.long
def test_real_dialogues_are_prepared_and_train_with_none_skipped(raylrl, llama, tmp_path):
    logs = real_data("learn2ask/mts_dialog_raw.jsonl")
    rows = tmp_path / "rows.jsonl"
    run = tmp_path / "run"
    result = raylrl("prepare", "task=learn2ask", f"data.train={logs}", f"output={rows}")
    assert result.status == 0 and "later answers" in result.err
    stops = [row["session_id"] for row in read_lines(rows) if row["decision_truth"] == "stop"]
    assert stops == [log["session_id"] for log in read_lines(logs)]
    assert read_lines(raylrl("rows", "task=learn2ask", f"data.train={rows}").out) == read_lines(rows)
    words = "steps=1", "eval.max_rows=4", "warmup.steps=0"
    assert raylrl("run", "task=learn2ask", f"data.train={rows}", *tiny(llama), *words, f"output={run}").status == 0
    assert json.loads((run / "run.json").read_text())["rows_skipped"] == 0


@pytest.mark.vllm
@pytest.mark.long
def test_two_vllm_engines_and_two_zero3_workers_train_on_a_hosted_judges_verdicts(raylrl, llama, tmp_path):
    vllm = "engine=vllm", "max_model_len=2048", "engine_kwargs.kv_cache_memory_bytes=64000000"
    policy = [f"models.policy.{word}" for word in (*vllm, "replicas=2", "learner.workers=2", "learner.zero=3")]
    judge = [f"models.judge.{word}" for word in (*vllm, f"path={llama}", "sampling.max_tokens=110")]
    words = "steps=2", "warmup.steps=1", "eval.max_rows=4", "batch.prompts=4", f"output={tmp_path}"
    result = raylrl("run", "task=learn2ask", *tiny(llama), *policy, *judge, *words)
    assert result.status == 0, result.err
    steps = lines_of(tmp_path)[1]
    assert sum(line["judge/calls"] for line in steps) >= 10
    assert sum(line["judge/failures"] for line in steps) == 0
    assert max(line["policy/logprob_gap"] for line in steps) < 1e-4
    assert max(line["policy/grad_norm"] for line in steps) > 0
