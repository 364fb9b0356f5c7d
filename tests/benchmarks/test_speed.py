import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import ROOT
from benchmarks.speed.arithmetic import forward_flops
from benchmarks.speed.bench import Bench, Run
from benchmarks.speed.time_to_reward import Curve, compare
from benchmarks.speed.work import Work
from raylrl.commands.selftest.tiny import tiny_model

BARE_MACHINE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "deepspeed", "vllm", "pydantic", "omegaconf", "datasets", "matplotlib"]))
runpy.run_module("benchmarks.speed.learner", run_name="__main__")
"""


@pytest.mark.slow
def test_the_learners_benchmark_needs_neither_ray_nor_deepspeed_nor_a_models_files():
    words = "--shape", "tiny", "--work", "2", "3", "20", "4", "--steps", "1", "--plain"
    printed = subprocess.check_output([sys.executable, "-c", BARE_MACHINE, *words], cwd=ROOT)
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [(row["learner"], row["shared"]) for row in rows] == [
        ("raylrl", False),
        ("raylrl", True),
        ("transformers", False),
    ]
    assert all(row["sequence_tokens_per_s"] * row["median_s"] == pytest.approx(2 * 3 * 24) for row in rows)


def test_the_arithmetic_of_a_pass_is_what_torch_counts_less_the_masked_half_of_attention():
    model, tokens = tiny_model(), 24
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(tokens)[None], logits_to_keep=4)
    attention = model.model.layers[0].self_attn
    masked = len(model.model.layers) * 2 * attention.q_proj.out_features * tokens**2
    ours = forward_flops(model.config, prompts=1, group_size=1, prompt_tokens=20, new_tokens=4)
    assert ours == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)


def test_steps_that_fill_or_drain_the_pipeline_do_not_count(monkeypatch, tmp_path):
    def run(rows, *words):
        return Run(list(range(1, int(dict(it.split("=") for it in words)["steps"]) + 1)), 0)

    bench = Bench(1, tmp_path, [], [1])
    bench.chat, bench.run = None, run
    monkeypatch.setattr(Work, "rows", lambda *arguments: [])
    assert bench.time_steps(Work(1, 2, 3, 4), 3, staleness=2).steps == [4, 5, 6]


def test_idle_shares_are_weighted_by_each_steps_time():
    keys = "time/step_s", "time/learn_s", "time/idle/judge"
    run = Run([dict(zip(keys, it, strict=True)) for it in [(9, 1, 0.0), (1, 1, 1.0)]], 0)
    assert run.idle_shares() == pytest.approx({"judge_idle": 0.1, "learner_idle": 0.8})


def test_evaluations_do_not_count_toward_the_time_to_a_reward():
    steps = [{"time/step_s": it} for it in (0.1, 2, 90, 3)]
    lines = [{"eval/reward": 0}, *steps[:2], {"eval/reward": 0.5}, *steps[2:], {"eval/reward": 1}]
    assert Curve.of(lines, eval_every=2) == Curve([0, 0.5, 1], [0, 4, 10])


def test_the_target_is_the_highest_reward_that_both_mean_curves_reach():
    ours = [Curve([0, 0.9, 0.5], [0, 10, 20]), Curve([0, 0.7, 0.7], [0, 10, 20])]
    rows = compare({"ours": ours, "peer": [Curve([0, 0.2, 0.4], [0, 30, 60])] * 2})
    expected = {"first": 0, "last": 0.6, "last_stderr": 0.1, "target": 0.4, "seconds_to_target": 5}
    assert rows["ours"] == pytest.approx(expected)
    assert rows["peer"]["seconds_to_target"] == 60
