"""Faults to plant in a copy of raylrl, and the checks of `raylrl selftest` that each must make fail.

`benchmarks.trials.planted_faults` plants them. The tests only make sure that these tables still fit the code.
"""

from typing import NamedTuple


class Edit(NamedTuple):
    """Replaces the text `old`, which must occur exactly once in `file`, with `new`. `file` is relative to raylrl/."""

    file: str
    old: str
    new: str


class Trial(NamedTuple):
    """One run of the self-test on an edited copy of raylrl."""

    groups: str
    """The groups of checks to run, as the self-test's `only=` takes them."""
    edits: list[Edit]
    failing_checks: list[str]


WRONG_KEYS = Edit(
    file="models/causal_attention.py",
    old="by_blocks(query, key, value, scoring.scale",
    new="by_blocks(query, key.flip(0), value, scoring.scale",
)
NO_TEMPERATURE = Edit(file="learner/head.py", old="logprob_grad / chunk.temperatures", new="logprob_grad")
UNSCALED_LOSS = Edit(
    file="learner/zero.py", old="loss * dist.get_world_size()", new="loss * 0.8 * dist.get_world_size()"
)
NO_MOMENTS = Edit(file="learner/snapshot.py", old="if fragment.name in saved.updates]", new="if False]")
WRONG_POSITIONS = Edit(
    file="actors/transformers/shared_cache.py", old="position_ids=positions,", new="position_ids=positions * 0,"
)
WRONG_LOGPROBS = Edit(
    file="actors/vllm_engine.py",
    old="_chosen_token_logprobs(choice.logprobs)",
    new="_chosen_token_logprobs(choice.logprobs)[::-1]",
)
# The first sync stays intact, as the checks before this one need it: the learner has then taken no step.
BROADCAST_GARBLED = Edit(
    file="sync/broadcast.py",
    old="send(buckets)",
    new="send(flat.roll(worker.gather_buckets.__self__.model.engine.global_steps) for flat in buckets)",
)
STORE_GARBLED = Edit(file="sync/object_store.py", old="ray.put(bucket.cpu()", new="ray.put(bucket.cpu().roll(1)")
LEARNER_DIES = Edit(
    file="sync/broadcast.py",
    old="            except ChannelBroken:\n",
    new="            except ChannelBroken:\n                import os; os._exit(1)\n",
)
IPC_GARBLED = Edit(
    file="sync/shared_buffer.py", old="buffer[: len(bucket)] = bucket", new="buffer[: len(bucket)] = bucket * 1.01"
)
SHIFTED_PART = Edit(
    file="learner/sequence_parallel.py", old=".split(part_length)[self.rank]", new=".split(part_length)[0]"
)
NO_ADVANTAGES = Edit(
    file="learner/micro_batches.py", old="[example.advantage for example in examples]", new="[0.0 for _ in examples]"
)
# This is no fault. It makes the check of the compiled head run on a CPU, where the self-test would skip it.
COMPILE_ON_A_CPU = Edit(
    file="commands/selftest/checks.py", old='_head") if testbed.gpus else', new='_head") if True else'
)

ZERO_CHECKS = [f"ZeRO {stage}" for stage in range(4)]
# An engine's checks stop at their first failure, so a trial breaks only one check of each engine.
TRIALS = [
    Trial(
        "learner", [WRONG_KEYS, NO_TEMPERATURE, COMPILE_ON_A_CPU], ["attention kernel", "chunked head", "compiled head"]
    ),
    Trial("learner", [SHIFTED_PART], ["long sequences"]),
    Trial("learner", [UNSCALED_LOSS, NO_MOMENTS], [*ZERO_CHECKS, "save and resume"]),
    Trial("transformers,vllm", [WRONG_POSITIONS, WRONG_LOGPROBS], ["transformers: sampling", "vllm: sampling"]),
    Trial("transformers,vllm", [BROADCAST_GARBLED], ["transformers: broadcast", "vllm: broadcast"]),
    Trial("transformers,vllm", [STORE_GARBLED], ["transformers: object store", "vllm: object store"]),
    Trial("transformers,vllm", [IPC_GARBLED], ["transformers: taking turns", "vllm: taking turns"]),
    Trial("transformers,run", [LEARNER_DIES, NO_ADVANTAGES], ["transformers: killed engine", "whole run"]),
]
