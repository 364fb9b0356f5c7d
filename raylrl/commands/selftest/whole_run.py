"""The self-test's last check: a few steps of a built-in task, run by the real command in a process of its own.

The run uses the task's own rows, a LoRA adapter, and the tiny model both as the policy and as its judge. Settings are
given as *words*, which are "key=value" strings as on the command line. The *testbed* has the tiny model, a temporary
folder and the number of GPUs. The *learner* trains the policy, and an *engine* samples from a model.
"""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE
from contextlib import nullcontext

import ray

from raylrl.cluster.nodes import live_nodes
from raylrl.cluster.resources import training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.commands.selftest.results import Check, Results
from raylrl.commands.selftest.testbed import SHARED_GPU_FRACTION, Testbed
from raylrl.errors import RunError
from raylrl.filesystem import Store, join_path

STEPS = 3
RUN_TIMEOUT_S = 420
SHOWN_ERROR_LINES = 15
RUN_WORDS = (
    "models.policy.replicas=1",
    "models.judge.replicas=1",
    "models.policy.learner.workers=1",
    f"steps={STEPS}",
    "staleness=1",
    "warmup.steps=1",
    "kl.coef=0.01",
    "batch.prompts=4",
    "batch.group_size=4",
    "eval.every=0",
    "models.policy.lora.rank=4",
    "models.policy.lr=1e-2",
    "models.policy.sampling.max_tokens=8",
    "models.judge.sampling.max_tokens=90",
)


def words_for(testbed: Testbed, engine: str) -> list[str]:
    """Returns the run's settings. The learner and both engines share one GPU, as they do with profile=gpu."""
    gpus = SHARED_GPU_FRACTION if testbed.gpus else 0
    return [*testbed.training_words(engine, gpus), *testbed.model_words("judge", engine, gpus), *RUN_WORDS]


async def check_whole_run(testbed: Testbed, results: Results) -> None:
    """Runs the check and adds its row to `results`, if the run has a place that all of its processes can write to."""
    words = words_for(testbed, testbed.usual_engine)
    shared_storage = os.environ.get("RAYLRL_STORAGE")

    async def train_and_inspect(_shared_processes: None) -> str:
        job = load_job(words, count_gpus=lambda: testbed.gpus)
        # This waits until the cluster can hold the run, and copies the tiny model to every node.
        await testbed.wait_for_room_and_copy_model(training_run_resources(job))
        output = join_path(shared_storage or str(testbed.folder), testbed.folder.name)
        run_folder = await _train([*words, f"output={output}"])
        return _inspect_run(run_folder, testbed)

    # A check is a function to run, or else a text that says why it cannot run here.
    check: Check[None] = train_and_inspect
    if not shared_storage and not _fits_on_only_node(testbed):
        check = "on several nodes, it needs a shared folder or a bucket in $RAYLRL_STORAGE"
    # `run_checks_with` enters a context that starts the processes which its checks share, and passes them to each
    # check. This run starts its own processes, so the context is empty, and `train_and_inspect` is given None.
    no_shared_processes = nullcontext()
    await results.run_checks_with(no_shared_processes, {"whole run": check})


def _fits_on_only_node(testbed: Testbed) -> bool:
    """Returns whether the cluster is a single node that has the hardware under test.

    If that node lacks the GPUs to be tested, then other nodes will join, and the run will span several.
    """
    nodes = live_nodes()
    if len(nodes) != 1:
        return False
    node_has_gpus = "GPU" in nodes[0].resources
    return node_has_gpus == bool(testbed.gpus)


async def _train(words: list[str]) -> str:
    """Runs the training command on this cluster, and returns the run's folder, which the command prints last."""
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    command = [sys.executable, "-m", "raylrl.run", *words]
    process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=PIPE, stderr=PIPE)
    kill_timer = asyncio.get_running_loop().call_later(RUN_TIMEOUT_S, process.kill)
    try:
        stdout, stderr = await process.communicate()
    finally:
        kill_timer.cancel()
        if process.returncode is None:
            process.kill()
    if process.returncode:
        last_lines = stderr.decode(errors="replace").splitlines()[-SHOWN_ERROR_LINES:]
        raise RunError("\n".join([f"the run ended with status {process.returncode}:", *last_lines]))
    return stdout.decode().splitlines()[-1]


def _inspect_run(run_folder: str, testbed: Testbed) -> str:
    """Returns a summary of the finished run. Raises RunError if its metrics or its files show that it went wrong."""
    store = Store(run_folder)
    logged_metrics = [json.loads(line) for line in store.read("metrics.jsonl").splitlines()]
    # Only the lines of training steps have a step time.
    steps = [metrics for metrics in logged_metrics if "time/step_s" in metrics]
    verdicts = sum(step["judge/calls"] for step in steps)
    gradient_norms = [step.get("policy/grad_norm") for step in steps]
    # The gap is the mean difference between the engine's log-probs and the learner's.
    # With staleness=1, later steps may train on replies from older weights, so only the first step's gap counts.
    logprob_gap = steps[0].get("policy/logprob_gap")
    is_gap_small = logprob_gap is not None and logprob_gap <= testbed.max_logprob_gap

    faults = []
    if len(steps) != STEPS:
        faults.append(f"it made {len(steps)} of {STEPS} steps")
    if not verdicts or any(step["judge/failures"] for step in steps):
        faults.append("the judge gave no verdict, or one that did not parse")
    if not any(gradient_norms) or any(step.get("policy/nonfinite_updates") for step in steps):
        faults.append(f"its gradients' norms were {gradient_norms}")
    if not is_gap_small:
        faults.append(f"the sampler's log-probs were {logprob_gap} from the learner's")
    if not store.has("final/policy/adapter_model.safetensors"):
        faults.append("it exported no adapter")
    if faults:
        raise RunError("; ".join(faults))
    return (
        f"{STEPS} steps with LoRA and {verdicts} verdicts; its log-probs were within {logprob_gap:.1g} of the learner's"
    )
