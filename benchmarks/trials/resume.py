"""Checks that a run that is killed again and again ends, bit for bit, as a run that never was.

    scripts/loopback python -m benchmarks.resume [--case grpo ppo] [--kills STAGE ...]

Tiny models train with `deterministic=true` and `staleness=0`. The second run gets a SIGKILL inside each of its stages,
and the same command is then given again. The exit status is 1 unless both runs end with the same weights, optimiser
moments, metrics and samples.
"""

import argparse
import json
import re
import tempfile
from functools import partial
from pathlib import Path

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command
from tests.support.judge import Answer, ScriptedJudge, verdict
from tests.support.local import read_lines, said, write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, samples_of, tiny

STEPS = 12
CHECKPOINT_EVERY = 4
EVAL_EVERY = 8
COMMON_SETTINGS = [
    "profile=cpu",
    "deterministic=true",
    "staleness=0",
    f"checkpoint.every={CHECKPOINT_EVERY}",
    f"steps={STEPS}",
    f"warmup.steps={STEPS}",
    f"eval.every={EVAL_EVERY}",
    "eval.max_rows=8",
    "batch.prompts=3",
    "kl.coef=0.2",
]
# The stages in which each case's run is killed. "step" stands for the RL steps.
STAGES_BY_CASE = {"grpo": ["preparation", "warmup", "step", "evaluation"], "ppo": ["warmup", "reward_model", "step"]}
# Times differ, and so do the judge's calls: a resumed run takes the verdicts that it has paid for from its own files.
METRICS_THAT_MAY_DIFFER = ("time/", "judge/", "eval/judge/")
# In the log, this finds the name of the checkpoint that a run resumed from, or else the word "beginning".
RESUMED_CHECKPOINT = re.compile(r"^Resuming from (?:checkpoint|the) ([\w-]+)", re.MULTILINE)


def judge_answer(request):
    """Answers Learn2Ask's two kinds of request: for a verdict on a reply, and for the facts in a consultation."""
    system_message, user_message = request["messages"]
    if "content_score" in system_message["content"]:
        content_score = len(user_message["content"]) % 3 / 2  # 0, 0.5 or 1, and always the same for one request.
        return verdict(format_score=1.0, content_score=content_score)
    return Answer('["symptom: cough"]', delay_s=1)  # The delay leaves time for a kill during the preparation.


def grpo_settings(folder, model_folder, judge_url):
    """Returns the settings of Learn2Ask on ten raw logs, which the run must first prepare with the judge."""
    logs = []
    for number in range(10):
        logs.append({"session_id": number, "messages": said(f"cough {number}", "Dry?", "Yes", "Rest.")})
    logs_file = write_lines(folder / "logs.jsonl", logs)
    return [
        "task=learn2ask",
        *COMMON_SETTINGS,
        f"data.train={logs_file}",
        "data.eval_fraction=0.3",
        *tiny(model_folder),
        "models.policy.lr=1e-3",
        f"models.judge.url={judge_url}",
    ]


def ppo_settings(model_folder):
    """Returns the settings of Text2Chart: two policies with adapters, value heads, dropout and an adaptive KL."""
    return [
        "task=text2chart",
        *COMMON_SETTINGS,
        *tiny(model_folder, "coder"),
        *tiny(model_folder, "describer"),
        f"models.reward.path={model_folder}",
        "reward_model={max_rows: 12, pairs: 2, epochs: 3}",
        "batch.passes=2",
    ]


def is_inside(stage, run, judge):
    """Returns whether a kill would now hit the run in this stage.

    In a stage with steps, the run must also be past a checkpoint, with work since then that the kill will lose.
    """
    if stage == "preparation":
        return bool(judge.requests) and "Prepared" not in run.log
    last_metrics = run.last_line
    if stage == "evaluation":  # The step before the evaluation is logged, and the evaluation is not.
        return last_metrics.get("step") == EVAL_EVERY and "time/step_s" in last_metrics
    step_metric = "step" if stage == "step" else f"{stage}_step"
    return CHECKPOINT_EVERY + 2 <= last_metrics.get(step_metric, 0) < STEPS


def outcome(run_folder):
    """Returns what must be equal in both runs: each tensor file's bytes by its path, the metrics and the samples."""
    parts = {}
    for pattern in ("final/*/*.safetensors", f"checkpoints/step-{STEPS:06}/*/*.safetensors"):
        for file in run_folder.glob(pattern):
            parts[str(file.relative_to(run_folder))] = file.read_bytes()
    parts["metrics"] = []
    for metrics in read_lines(run_folder / "metrics.jsonl"):
        comparable = {name: value for name, value in metrics.items() if not name.startswith(METRICS_THAT_MAY_DIFFER)}
        parts["metrics"].append(comparable)
    parts["samples"] = samples_of(run_folder / "samples")
    return parts


def check_every_step_had_a_gradient(run_folder):
    """Asserts that the weights changed in each RL step. Otherwise equal weights would prove little."""
    steps = lines_of(run_folder)[1]  # The lines of the RL steps in metrics.jsonl.
    for metrics in steps:
        grad_norms = [value for name, value in metrics.items() if name.endswith("/grad_norm")]
        assert any(grad_norms)


def run_trial(case, stages, environment, folder, judge):
    """Makes one whole run, and one that is killed in each of the `stages`. Asserts that they end alike."""
    model_folder = save(tiny_model(), folder / "model")
    settings = ppo_settings(model_folder) if case == "ppo" else grpo_settings(folder, model_folder, judge.url)

    def new_run(name):
        own_cache = {"RAYLRL_CACHE": f"{folder}/{name}-cache"}  # Or the second run would find its rows prepared.
        return Command(environment | own_cache, folder / name, folder / f"{name}.log", *settings)

    whole_run = new_run("whole")
    whole_run.start().finish()
    check_every_step_had_a_gradient(whole_run.output)

    judge.requests.clear()
    killed_run = new_run("killed")
    for stage in stages:
        killed_run.start()
        killed_run.wait_until(partial(is_inside, stage, killed_run, judge), poll_s=0.005)
        killed_run.process.kill()
        killed_run.process.wait()
        assert is_inside(stage, killed_run, judge), f"The kill came after {stage}."
    killed_run.start().finish()

    expected = outcome(whole_run.output)
    actual = outcome(killed_run.output)
    differing_parts = [part for part in expected.keys() | actual.keys() if expected.get(part) != actual.get(part)]
    assert not differing_parts, differing_parts
    resumed_from = RESUMED_CHECKPOINT.findall(killed_run.log)
    return {"killed_in": stages, "resumed_from": resumed_from, "identical": list(expected)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs="+", choices=STAGES_BY_CASE, default=list(STAGES_BY_CASE))
    parser.add_argument("--kills", nargs="+", metavar="STAGE", help="only in these stages")
    arguments = parser.parse_args()

    with ScriptedJudge() as judge, local_cluster("--nodes=0", "--head-cpus=2") as environment:
        judge.script = judge_answer
        for case in arguments.case:
            stages = arguments.kills or STAGES_BY_CASE[case]
            with tempfile.TemporaryDirectory() as folder:
                result = run_trial(case, stages, environment, Path(folder), judge)
            print(json.dumps({"case": case, **result}), flush=True)
        judge.shutdown()


if __name__ == "__main__":
    main()
