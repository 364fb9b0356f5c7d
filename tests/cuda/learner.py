"""What the tests call on the stand-in to try a learner alone: its first worker, which here needs no others."""

import os
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
import triton

from raylrl.commands.selftest.tiny import EOS
from raylrl.learner.worker import Learner
from raylrl.records import Batch, Example
from tests.cuda.stand_in.ledger import GB, own_account

DEVICE = torch.device("cuda", 0)


@dataclass
class Trial:
    peak_gb: float = 0
    asleep_gb: float | None = None
    """Only if it takes turns."""
    overlaps_reduction: bool = False
    """Whether DeepSpeed is set to reduce gradients while the backward pass goes on."""
    micro_batches: list[int] = field(default_factory=list)
    """Of each step."""
    collective_bytes: list[int] = field(default_factory=list)
    """Of each step."""
    triton_kernels: set[str] = field(default_factory=set)
    """The names of those that the steps have launched."""


def start_learner(settings):
    """As `raylrl.learner.worker.serve` does under Ray Train."""
    workers = settings.models["policy"].learner.workers
    os.environ.update(RANK="0", WORLD_SIZE=str(workers), LOCAL_WORLD_SIZE=str(workers))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", STAND_IN_ROLE="policy learner")
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=workers)
    learner = Learner("policy", settings, [EOS], DEVICE)
    learner.reset_optimizer_and_reference()
    return learner


def random_batch(groups, group_size, prompt_tokens, reply_tokens, seed, sampling=None):
    """Prompts and replies of varying lengths, up to those given."""
    chance, examples = np.random.default_rng(seed), []
    for group in range(groups):
        prompt = chance.integers(3, 2000, chance.integers(prompt_tokens // 2, prompt_tokens) + 1)
        for _ in range(group_size):
            reply = chance.integers(3, 2000, chance.integers(reply_tokens // 5, reply_tokens) + 1)
            ids = np.concatenate([prompt, reply])
            fields = {"group": group, "max_tokens": reply_tokens}
            if sampling:
                fields |= sampling | {"arrays": {"sampler_logprobs": np.zeros(len(reply), np.float32)}}
            examples.append(Example(ids, len(prompt), float(chance.normal()), **fields))
    return Batch("rl", examples, 1e-6)


def try_learner(settings, batches, sampling=None):
    """Makes a step on each batch, with all that a sync and a turn ask of a learner after it.

    A batch is given as its groups, their size, and the most tokens in a prompt and in a reply. `sampling` has
    the fields of `Example` that say how its replies were truncated.
    """
    learner, trial = start_learner(settings), Trial()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: trial.triton_kernels.add(launch.get()["name"]))
    trial.overlaps_reduction = learner.model.engine.zero_overlap_comm()
    sizes = settings.models["policy"].learner
    for seed, shape in enumerate(batches):
        batch = random_batch(*shape, seed, sampling)
        ranks = sizes.workers // sizes.sequence_parallel
        budget = sizes.micro_batch_tokens * sizes.sequence_parallel
        trial.micro_batches.append(
            len(learner.model.module.plan_micro_batches(batch.examples, ranks=ranks, max_tokens=budget)[0])
        )

        bytes_before = own_account().collective_bytes
        learner.trainer.step(batch)
        trial.collective_bytes.append(own_account().collective_bytes - bytes_before)

        learner.weight_probe(list(range(3, 30)))
        deque(learner.gather_buckets(learner.weight_layout(), this_worker_sends=True), maxlen=0)
        if settings.colocate is True:
            learner.sleep(keeps_weights=False)
            trial.asleep_gb = max(trial.asleep_gb or 0, own_account().held_bytes[0] / GB)
            learner.wake()
    trial.peak_gb = own_account().peak_bytes[0] / GB
    return trial
