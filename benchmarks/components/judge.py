"""How busy does a run keep a judge that is its bottleneck?

    python benchmarks/judge.py [--steps 8] [SETTING=VALUE ...]

The judge is scripted: it takes 2 s a call, and refuses more than 64 at once. The policy is a tiny random model.
Exits 1 unless the judge's slots are at least 80% in use, from the first step's first call to the last.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from raylrl.commands.selftest.tiny import save, tiny_model
from tests.support.judge import Answer, ScriptedJudge
from tests.support.local import write_lines

CALL_S, SLOTS, TARGET = 2, 64, 0.8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    served = []

    def script(request):
        if judge.active > SLOTS:
            return Answer("too many at once", 429)
        served.append(request)
        return Answer(json.dumps({"polite": len(served) % 4}), delay_s=CALL_S)

    with tempfile.TemporaryDirectory() as name, ScriptedJudge() as judge:
        judge.script, folder = script, Path(name)
        rows = write_lines(folder / "rows.jsonl", [{"messages": f"question {n}"} for n in range(1000)])
        words = [f"task={Path(__file__).parents[2] / 'examples/polite.py'}", f"data.train={rows}", "profile=cpu"]
        words += [f"models.policy.path={save(tiny_model(), folder / 'model')}", "models.policy.sampling.max_tokens=16"]
        words += [f"models.judge.url={judge.url}", f"models.judge.concurrency={SLOTS}", f"output={folder / 'run'}"]
        words += [f"steps={arguments.steps}", "batch.prompts=32", "batch.group_size=5", "staleness=1", "eval.every=0"]
        subprocess.run([sys.executable, "-m", "raylrl.run", *words, *arguments.settings], check=True, stdout=sys.stderr)
        judge.shutdown()
    seconds = judge.times[-1] + CALL_S - judge.times[1]  # The first call is the trial, before the models load.
    busy = (len(served) - 1) * CALL_S / (SLOTS * seconds)
    result = {"calls": len(served), "refused": len(judge.times) - len(served), "seconds": round(seconds, 1)}
    print(json.dumps(result | {"busy": round(busy, 3)}))
    return 0 if busy >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
