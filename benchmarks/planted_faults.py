"""Can each of `raylrl selftest`'s checks fail? It runs them on copies of raylrl with a line broken.

    python -m benchmarks.planted_faults [NUMBER ...]

Prints each check that a fault was planted for, and what it said. Exits 1 unless all of those failed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each fault is a file, a piece of its text, and what takes that piece's place.
WRONG_KEYS = (
    "models/causal_attention.py",
    "by_blocks(query, key, value, scoring.scale",
    "by_blocks(query, key.flip(0), value, scoring.scale",
)
NO_TEMPERATURE = "learner/head.py", "logprob_grad / chunk.temperatures", "logprob_grad"
UNSCALED_LOSS = "learner/zero.py", "loss * dist.get_world_size()", "loss * 0.8 * dist.get_world_size()"
NO_MOMENTS = "learner/snapshot.py", "if fragment.name in saved.updates]", "if False]"
WRONG_POSITIONS = "actors/transformers/shared_cache.py", "position_ids=positions,", "position_ids=positions * 0,"
WRONG_LOGPROBS = "actors/vllm_engine.py", "_of_own_tokens(choice.logprobs)", "_of_own_tokens(choice.logprobs)[::-1]"
# It spares the first sync, which the checks before it need.
BROADCAST_GARBLED = (
    "sync/broadcast.py",
    "send(buckets)",
    "send(it.roll(worker.gather_buckets.__self__.model.engine.global_steps) for it in buckets)",
)
STORE_GARBLED = "sync/object_store.py", "ray.put(bucket.cpu()", "ray.put(bucket.cpu().roll(1)"
LEARNER_DIES = (
    "sync/broadcast.py",
    "            except ChannelBroken:\n",
    "            except ChannelBroken:\n                import os; os._exit(1)\n",
)
IPC_GARBLED = "sync/shared_buffer.py", "buffer[: len(bucket)] = bucket", "buffer[: len(bucket)] = bucket * 1.01"
SHIFTED_PART = "learner/sequence_parallel.py", ".split(part_length)[self.rank]", ".split(part_length)[0]"
NO_ADVANTAGES = "learner/micro_batches.py", "[example.advantage for example in examples]", "[0.0 for _ in examples]"
ZERO = [f"ZeRO {stage}" for stage in range(4)]
# The groups to run, their faults, and the checks that must fail. An engine's checks stop at their first failure.
TRIALS = [
    ("learner", [WRONG_KEYS, NO_TEMPERATURE], ["attention kernel", "chunked head", "compiled head"]),
    ("learner", [SHIFTED_PART], ["long sequences"]),
    ("learner", [UNSCALED_LOSS, NO_MOMENTS], [*ZERO, "save and resume"]),
    ("transformers,vllm", [WRONG_POSITIONS, WRONG_LOGPROBS], ["transformers: sampling", "vllm: sampling"]),
    ("transformers,vllm", [BROADCAST_GARBLED], ["transformers: broadcast", "vllm: broadcast"]),
    ("transformers,vllm", [STORE_GARBLED], ["transformers: object store", "vllm: object store"]),
    ("transformers,vllm", [IPC_GARBLED], ["transformers: taking turns", "vllm: taking turns"]),
    ("transformers,run", [LEARNER_DIES, NO_ADVANTAGES], ["transformers: killed engine", "whole run"]),
]
ON_A_CPU_TOO = "commands/selftest/checks.py", '_head") if testbed.gpus else', '_head") if True else'


def outcomes(groups, faults):
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "raylrl", Path(folder, "raylrl"))
        for file, old, new in faults:
            text = (package / file).read_text()
            assert text.count(old) == 1, f"{file} no longer has {old!r}"
            (package / file).write_text(text.replace(old, new))
        command = [sys.executable, "-m", "raylrl", "selftest", f"only={groups}"]
        run = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, stdout=sys.stderr)
        rows = json.loads(Path(folder, "raylrl-selftest.json").read_text())["checks"]
        assert run.returncode == any(it["status"] == "failed" for it in rows)
        return {it["check"]: it for it in rows}


def main():
    rows = []
    for groups, faults, checks in [TRIALS[int(it)] for it in sys.argv[1:]] or TRIALS:
        found = outcomes(groups, [*faults, *[ON_A_CPU_TOO] * ("compiled head" in checks)])
        rows += (planted := [found[it] for it in checks])
        print(*map(json.dumps, planted), sep="\n", flush=True)
    return 0 if all(it["status"] == "failed" for it in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
