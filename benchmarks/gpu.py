"""Ten minutes on one GPU: the self-test, the learner beside a plain transformers one, and some steps of Learn2Ask.

    python -m benchmarks.gpu [--output raylrl-gpu.json] [--minutes 9.5] [--only PART ...]

It downloads nothing, as its models have random weights. Without vLLM, it samples with the transformers engine. The
JSON file is written after each part, and a part that fails or hangs does not stop the later ones. The exit status is 1
unless every part that applies to this machine has passed.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import util
from pathlib import Path

import psutil

from raylrl.cluster.connection import end_processes
from raylrl.cluster.gpu_memory import local_cards_gb
from raylrl.commands.selftest.command import installed_versions
from raylrl.commands.selftest.testbed import describe_node

ROWS = Path(util.find_spec("raylrl").origin).parent / "tasks/learn2ask/consultations.jsonl"
SHAPE = "Qwen3-0.6B"
LEARNER_WORK = (16, 8, 512, 256)  # Prompts, replies to each, and the tokens in a prompt and in a reply.
# The plain learner needs about 10 GB whatever its micro-batch, and 3 MB for each token. These leave it some room.
RESERVED_GB, PACK_TOKENS_PER_GB = 13, 250
LEARN2ASK_STEPS = 6
LARGEST_SHARE = 0.5  # Of the whole time, for one part.
KEPT_CHARACTERS = 6000


class DoesNotApply(Exception):
    """The part has nothing to check on this machine."""


class Part:
    """Runs one part's commands, and keeps what they have printed and found, even if they fail."""

    def __init__(self, folder, limit_s):
        self.folder, self.result = folder, None
        self._deadline, self._log = time.monotonic() + limit_s, folder / "output.log"
        self._log.touch()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def python(self, *words):
        with self._log.open("a") as stream:
            process = psutil.Popen([sys.executable, "-m", *map(str, words)], stdout=stream, stderr=subprocess.STDOUT)
        try:
            status = process.wait(max(self._deadline - time.monotonic(), 0))
        except BaseException:
            end_with_children(process)
            raise
        if status:
            raise subprocess.CalledProcessError(status, words[0])


def end_with_children(process):
    """Returns once they are gone, so that the next part has the whole card."""
    end_processes([*process.children(recursive=True), process], timeout_s=10)


def selftest(group, part):
    report = part.folder / "selftest.json"
    try:
        part.python("raylrl", "selftest", f"only={group}", f"output={report}")
    finally:
        if report.exists():
            part.result = json.loads(report.read_text())["checks"]
    if all(check["status"] == "not run" for check in part.result):
        raise DoesNotApply(part.result[0]["detail"])


def learner(part):
    budget = max(round(PACK_TOKENS_PER_GB * (local_cards_gb()[0] - RESERVED_GB)), sum(LEARNER_WORK[2:]))
    try:
        part.python(
            "benchmarks.speed.learner", "--shape", SHAPE, "--work", *LEARNER_WORK, "--budget", budget, "--plain"
        )
    finally:
        part.result = json_lines(part.output)


def learn2ask(part):
    """The `gpu` profile as the plan sizes it for one card, with the same random model as policy and as judge."""
    model, run = part.folder / "model", part.folder / "run"
    part.python("benchmarks.fixtures.random_model", SHAPE, model)
    engine = "vllm" if util.find_spec("vllm") else "transformers"
    words = ["task=learn2ask", "profile=gpu", "gpus=1", f"steps={LEARN2ASK_STEPS}", "warmup.steps=1", f"output={run}"]
    words += [f"data.train={ROWS}", "data.eval=null", "eval.every=0", "models.judge.sampling.max_tokens=128"]
    for name in ("policy", "judge"):
        words += [f"models.{name}.path={model}", f"models.{name}.engine={engine}"]
    try:
        part.python("raylrl.run", *words)
    finally:
        if (run / "metrics.jsonl").exists():
            part.result = json_lines((run / "metrics.jsonl").read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"')]


# If time runs out, the parts at the end are left. They mostly check what the Learn2Ask run has used already.
PARTS = {
    "selftest-learner": partial(selftest, "learner"),
    "learner": learner,
    "learn2ask": learn2ask,
    "selftest-vllm": partial(selftest, "vllm"),
    "selftest-transformers": partial(selftest, "transformers"),
    "selftest-run": partial(selftest, "run"),
}


def outcome_of(work, limit_s):
    if limit_s <= 0:
        return {"status": "not run, as the time was up"}
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="raylrl-gpu-") as folder:
        part = Part(Path(folder), limit_s)
        try:
            work(part)
            status = "passed"
        except DoesNotApply as reason:
            status = f"does not apply: {reason}"
        except psutil.TimeoutExpired:
            status = f"stopped after {limit_s:.0f} s"
        except Exception as error:
            status = f"failed: {error}"
        seconds = round(time.monotonic() - started, 1)
        return {"status": status, "seconds": seconds, "result": part.result, "output": part.output[-KEPT_CHARACTERS:]}


def run_parts(parts, output, minutes):
    """Returns whether all that apply have passed."""
    deadline = time.monotonic() + 60 * minutes
    report = {"platform": platform.platform(), "versions": installed_versions(), "node": describe_node(), "parts": {}}
    output.write_text(json.dumps(report, indent=2))
    for name, work in parts.items():
        print(f"{name}: ", end="", flush=True)
        report["parts"][name] = outcome_of(work, min(deadline - time.monotonic(), LARGEST_SHARE * 60 * minutes))
        output.write_text(json.dumps(report, indent=2))
        print(report["parts"][name]["status"], flush=True)
    print(f"The results are in {output}")
    return all(outcome["status"].startswith(("passed", "does not apply")) for outcome in report["parts"].values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("raylrl-gpu.json"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all parts together")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    flags = parser.parse_args()
    if not local_cards_gb():
        parser.error("nvidia-smi shows no GPU on this machine.")
    if not flags.output.parent.is_dir():
        parser.error(f"the folder of {flags.output} does not exist.")
    has_passed = run_parts({name: PARTS[name] for name in flags.only}, flags.output, flags.minutes)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
