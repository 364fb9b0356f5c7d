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
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks.speed.work import Work
from raylrl.cluster.connection import end_processes
from raylrl.cluster.gpu_memory import local_gpu_sizes_gb
from raylrl.commands.selftest.command import installed_versions
from raylrl.commands.selftest.testbed import describe_node

LEARN2ASK_ROWS = Path(find_spec("raylrl").origin).parent / "tasks/learn2ask/consultations.jsonl"
LEARN2ASK_STEPS = 6
MODEL_SHAPE = "Qwen3-0.6B"
LEARNER_WORK = Work(prompts=16, group_size=8, prompt_tokens=512, new_tokens=256)
# The plain learner needs about 10 GB whatever its micro-batch, and 3 MB for each token. These leave it some room.
RESERVED_GB = 13
MICRO_BATCH_TOKENS_PER_GB = 250
MAX_SHARE_OF_TIME = 0.5  # No single part gets more of the whole time.
KEPT_OUTPUT_CHARACTERS = 6000


class DoesNotApply(Exception):
    """The part has nothing to check on this machine."""


class Part:
    """Runs one part's commands, and keeps what they have printed and found, even if they fail."""

    def __init__(self, folder, limit_s):
        self.folder = folder
        self.result = None
        """What the part has found, as anything that JSON can hold. The part's function sets it."""
        self._deadline = time.monotonic() + limit_s
        self._log = folder / "output.log"
        self._log.touch()

    @property
    def output(self):
        """All that the part's commands have printed so far."""
        return self._log.read_text(errors="replace")

    def python(self, module, *arguments):
        """Runs `python -m MODULE ...`. Raises if that fails, or psutil.TimeoutExpired if the part's time runs out."""
        command = [sys.executable, "-m", module, *map(str, arguments)]
        with self._log.open("a") as log:
            process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = process.wait(timeout=max(self._deadline - time.monotonic(), 0))
        except BaseException:
            end_with_children(process)
            raise
        if status:
            raise subprocess.CalledProcessError(status, module)


def end_with_children(process):
    """Kills the process and its descendants. It waits until they are gone, so that the next part has the whole GPU."""
    end_processes([*process.children(recursive=True), process], timeout_s=10)


def run_selftest(group, part):
    """Runs one group of the self-test's checks."""
    report_file = part.folder / "selftest.json"
    try:
        part.python("raylrl", "selftest", f"only={group}", f"output={report_file}")
    finally:
        if report_file.exists():
            part.result = json.loads(report_file.read_text())["checks"]
    if all(check["status"] == "not run" for check in part.result):
        raise DoesNotApply(part.result[0]["detail"])


def time_learner(part):
    """Times raylrl's learner and a plain one, with micro-batches as large as the plain one can take on this GPU."""
    work = LEARNER_WORK
    spare_gb = local_gpu_sizes_gb()[0] - RESERVED_GB
    micro_batch_tokens = max(round(MICRO_BATCH_TOKENS_PER_GB * spare_gb), work.sequence_tokens)
    arguments = ["--shape", MODEL_SHAPE, "--budget", micro_batch_tokens, "--plain"]
    arguments += ["--work", work.prompts, work.group_size, work.prompt_tokens, work.new_tokens]
    try:
        part.python("benchmarks.speed.learner", *arguments)
    finally:
        part.result = json_lines(part.output)


def train_learn2ask(part):
    """Trains a few steps under the `gpu` profile on one GPU, with the same random model as the policy and the judge."""
    model_folder = part.folder / "model"
    run_folder = part.folder / "run"
    part.python("benchmarks.fixtures.random_model", MODEL_SHAPE, model_folder)

    settings = [
        "task=learn2ask",
        "profile=gpu",
        "gpus=1",
        f"steps={LEARN2ASK_STEPS}",
        "warmup.steps=1",
        f"output={run_folder}",
        f"data.train={LEARN2ASK_ROWS}",
        "data.eval=null",
        "eval.every=0",
        "models.judge.sampling.max_tokens=128",
    ]
    engine = "vllm" if find_spec("vllm") else "transformers"
    for name in ("policy", "judge"):
        settings += [f"models.{name}.path={model_folder}", f"models.{name}.engine={engine}"]
    metrics_file = run_folder / "metrics.jsonl"
    try:
        part.python("raylrl.run", *settings)
    finally:
        if metrics_file.exists():
            part.result = json_lines(metrics_file.read_text())


def json_lines(text):
    """Returns the JSON objects among the text's lines, and skips other lines, such as warnings."""
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"')]


# If time runs out, the parts at the end are left. They mostly check what the Learn2Ask run has used already.
PARTS = {
    "selftest-learner": partial(run_selftest, "learner"),
    "learner": time_learner,
    "learn2ask": train_learn2ask,
    "selftest-vllm": partial(run_selftest, "vllm"),
    "selftest-transformers": partial(run_selftest, "transformers"),
    "selftest-run": partial(run_selftest, "run"),
}


def outcome_of(part_function, limit_s):
    """Calls the function with a new `Part`, and returns that part's entry in the JSON file, whatever went wrong."""
    if limit_s <= 0:
        return {"status": "not run, as the time was up"}
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="raylrl-gpu-") as folder:
        part = Part(Path(folder), limit_s)
        try:
            part_function(part)
            status = "passed"
        except DoesNotApply as reason:
            status = f"does not apply: {reason}"
        except psutil.TimeoutExpired:
            status = f"stopped after {limit_s:.0f} s"
        except Exception as error:
            status = f"failed: {error}"
        return {
            "status": status,
            "seconds": round(time.monotonic() - started_at, 1),
            "result": part.result,
            "output": part.output[-KEPT_OUTPUT_CHARACTERS:],
        }


def run_parts(parts, output, minutes):
    """Runs the `parts`, which are functions by name, and writes the file `output`. Returns whether none has failed."""
    total_s = 60 * minutes
    deadline = time.monotonic() + total_s
    report = {"platform": platform.platform(), "versions": installed_versions(), "node": describe_node(), "parts": {}}
    output.write_text(json.dumps(report, indent=2))
    for name, part_function in parts.items():
        print(f"{name}: ", end="", flush=True)
        limit_s = min(deadline - time.monotonic(), MAX_SHARE_OF_TIME * total_s)
        outcome = outcome_of(part_function, limit_s)
        report["parts"][name] = outcome
        output.write_text(json.dumps(report, indent=2))
        print(outcome["status"], flush=True)
    print(f"The results are in {output}")
    return all(outcome["status"].startswith(("passed", "does not apply")) for outcome in report["parts"].values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("raylrl-gpu.json"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all parts together")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    if not local_gpu_sizes_gb():
        parser.error("nvidia-smi shows no GPU on this machine.")
    if not arguments.output.parent.is_dir():
        parser.error(f"the folder of {arguments.output} does not exist.")

    chosen_parts = {name: PARTS[name] for name in arguments.only}
    has_passed = run_parts(chosen_parts, arguments.output, arguments.minutes)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
