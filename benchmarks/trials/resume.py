"""Does a run that is killed again and again end as one that never was, bit for bit?

    scripts/loopback python benchmarks/resume.py [--case grpo ppo] [--kills NAME ...]

Tiny models train with `deterministic=true` and `staleness=0`. The second run gets a SIGKILL inside each of its stages,
and the same command is given again. Exits 1 unless both end with the same weights, moments, metrics and samples.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.commands import Command
from tests.support.judge import Answer, ScriptedJudge, verdict
from tests.support.local import read_lines, said, write_lines
from tests.support.processes import local_cluster
from tests.support.runs import lines_of, samples_of, tiny

STEPS, EVERY = 12, 4
WORDS = "profile=cpu", "deterministic=true", "staleness=0", f"checkpoint.every={EVERY}", f"steps={STEPS}"
WORDS = *WORDS, f"warmup.steps={STEPS}", f"eval.every={2 * EVERY}", "eval.max_rows=8", "batch.prompts=3", "kl.coef=0.2"
KILLS = {"grpo": ["preparation", "warmup", "step", "evaluation"], "ppo": ["warmup", "reward_model", "step"]}


def script(request):
    system, user = (message["content"] for message in request["messages"])
    return verdict(1.0, len(user) % 3 / 2) if "content_score" in system else Answer('["symptom: cough"]', delay_s=1)


def words_for(case, folder, judge):
    model = save(tiny_model(), folder / "model")
    if case == "ppo":  # Two policies with adapters, value heads, dropout in the warm-up, and an adaptive KL.
        models = *tiny(model, "coder"), *tiny(model, "describer"), f"models.reward.path={model}"
        return "task=text2chart", *WORDS, *models, "reward_model={max_rows: 12, pairs: 2, epochs: 3}", "batch.passes=2"
    logs = [{"session_id": n, "messages": said(f"cough {n}", "Dry?", "Yes", "Rest.")} for n in range(10)]
    data = f"data.train={write_lines(folder / 'logs.jsonl', logs)}", "data.eval_fraction=0.3"
    return "task=learn2ask", *WORDS, *data, *tiny(model), "models.policy.lr=1e-3", f"models.judge.url={judge.url}"


def is_inside(stage, run, judge):
    """In a stage with steps: past a checkpoint, with work since then that will be lost."""
    if stage == "preparation":
        return bool(judge.requests) and "Prepared" not in run.log
    line = run.last_line
    if stage == "evaluation":
        return line.get("step") == 2 * EVERY and "time/step_s" in line
    return EVERY + 2 <= line.get("step" if stage == "step" else f"{stage}_step", 0) < STEPS


def outcome(output):
    files = [*output.glob("final/*/*.safetensors"), *output.glob(f"checkpoints/step-{STEPS:06}/*/*.safetensors")]
    # A resumed run takes the verdicts that it has already paid for from its own files.
    metrics = [
        {key: it for key, it in line.items() if not key.startswith(("time/", "judge/", "eval/judge/"))}
        for line in read_lines(output / "metrics.jsonl")
    ]
    tensors = {str(it.relative_to(output)): it.read_bytes() for it in files}
    return tensors | {"metrics": metrics, "samples": samples_of(output / "samples")}


def trial(case, kills, environment, folder, judge):
    words = words_for(case, folder, judge)
    whole, killed = (
        Command(environment | {"RAYLRL_CACHE": f"{folder}/{it}-cache"}, folder / it, folder / f"{it}.log", *words)
        for it in ("whole", "killed")
    )
    whole.start().finish()
    judge.requests.clear()
    for stage in kills:
        killed.start().wait_until(lambda stage=stage: is_inside(stage, killed, judge), poll_s=0.005)
        killed.process.kill()
        killed.process.wait()
        assert is_inside(stage, killed, judge), f"The kill came after {stage}."
    killed.start().finish()

    expected, found = outcome(whole.output), outcome(killed.output)
    assert all(any(it for key, it in line.items() if key.endswith("/grad_norm")) for line in lines_of(whole.output)[1])
    assert not (different := [key for key in expected | found if expected.get(key) != found.get(key)]), different
    resumed = [line.split()[3].rstrip(".") for line in killed.log.splitlines() if line.startswith("Resuming")]
    return {"killed_in": kills, "resumed_from": resumed, "identical": list(expected)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs="+", choices=KILLS, default=list(KILLS))
    parser.add_argument("--kills", nargs="+", metavar="STAGE", help="only in these stages")
    arguments = parser.parse_args()
    with ScriptedJudge() as judge, local_cluster("--nodes=0", "--head-cpus=2") as environment:
        judge.script = script
        for case in arguments.case:
            with tempfile.TemporaryDirectory() as folder:
                found = trial(case, arguments.kills or KILLS[case], environment, Path(folder), judge)
            print(json.dumps({"case": case, **found}), flush=True)
        judge.shutdown()


if __name__ == "__main__":
    main()
