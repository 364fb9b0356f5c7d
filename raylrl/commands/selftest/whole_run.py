"""A few steps of the main task by the real command, with an adapter, a hosted judge and the task's own rows."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE
from contextlib import nullcontext

import ray

from raylrl.cluster.nodes import live_nodes
from raylrl.cluster.resources import run_resources
from raylrl.commands.arguments import load_job
from raylrl.commands.selftest.results import Check, Results
from raylrl.commands.selftest.testbed import SHARED_GPU, Testbed
from raylrl.errors import RunError
from raylrl.filesystem import Store, join_path

STEPS, RUN_S, SHOWN_LINES = 3, 420, 15
SETTINGS = (
    f"steps={STEPS} staleness=1 warmup.steps=1 kl.coef=0.01 batch.prompts=4 batch.group_size=4 eval.every=0 "
    "models.policy.lora.rank=4 models.policy.lr=1e-2 models.policy.sampling.max_tokens=8 "
    "models.judge.sampling.max_tokens=90"
)


def words_for(testbed: Testbed, engine: str) -> list[str]:
    """All roles share one GPU, as under the `gpu` profile."""
    gpus = SHARED_GPU if testbed.gpus else 0
    pinned = "models.policy.replicas=1", "models.judge.replicas=1", "models.policy.learner.workers=1"
    return [*testbed.words(engine, gpus), *testbed.model_words("judge", engine, gpus), *pinned, *SETTINGS.split()]


async def check_whole_run(testbed: Testbed, results: Results) -> None:
    words = words_for(testbed, testbed.usual_engine)

    async def check(_: None) -> str:
        await testbed.make_room(run_resources(load_job(words, lambda: testbed.gpus)))
        return _judged(
            await _train([*words, f"output={join_path(storage or str(testbed.folder), testbed.folder.name)}"]), testbed
        )

    storage = os.environ.get("RAYLRL_STORAGE")
    is_on_one_node = len(live_nodes()) == 1 and any("GPU" in it.resources for it in live_nodes()) == bool(testbed.gpus)
    no_storage = "on several nodes, it needs a shared folder or a bucket in $RAYLRL_STORAGE"
    checks: dict[str, Check[None]] = {"whole run": check if storage or is_on_one_node else no_storage}
    await results.add_all(nullcontext(), checks)


async def _train(words: list[str]) -> str:
    """Returns the run's folder."""
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    command = sys.executable, "-m", "raylrl.run", *words
    run = await asyncio.create_subprocess_exec(*command, env=environment, stdout=PIPE, stderr=PIPE)
    ending = asyncio.get_running_loop().call_later(RUN_S, run.kill)
    try:
        out, err = await run.communicate()
    finally:
        ending.cancel()
        if run.returncode is None:
            run.kill()
    if run.returncode:
        last_lines = err.decode(errors="replace").splitlines()[-SHOWN_LINES:]
        raise RunError("\n".join([f"the run ended with status {run.returncode}:", *last_lines]))
    return out.decode().splitlines()[-1]


def _judged(folder: str, testbed: Testbed) -> str:
    store = Store(folder)
    steps = [it for line in store.read("metrics.jsonl").splitlines() if "time/step_s" in (it := json.loads(line))]
    verdicts = sum(it["judge/calls"] for it in steps)
    # Only the first step's replies are sure to come from the weights that train on them.
    gap, norms = steps[0].get("policy/logprob_gap"), [it.get("policy/grad_norm") for it in steps]
    faults = {
        f"it made {len(steps)} of {STEPS} steps": len(steps) != STEPS,
        "the judge gave no verdict, or one that did not parse": not verdicts
        or any(it["judge/failures"] for it in steps),
        f"its gradients' norms were {norms}": not any(norms) or any(it.get("policy/nonfinite_updates") for it in steps),
        f"the sampler's log-probs were {gap} from the learner's": gap is None or not gap <= testbed.max_gap,
        "it exported no adapter": not store.has("final/policy/adapter_model.safetensors"),
    }
    if found := [text for text, is_so in faults.items() if is_so]:
        raise RunError("; ".join(found))
    return f"{STEPS} steps with LoRA and {verdicts} verdicts; its log-probs were within {gap:.1g} of the learner's"
