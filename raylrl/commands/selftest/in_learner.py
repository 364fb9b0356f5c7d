"""The checks that run inside a learner's workers, on every rank."""

import time
from dataclasses import replace
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

from raylrl.commands.selftest.results import Outcome, outcome
from raylrl.commands.selftest.tiny import EOS, naive_logprobs, random_groups
from raylrl.config.overrides import merge
from raylrl.config.settings import Settings
from raylrl.learner.attention import branch_by_branch, fused, kernel_fault
from raylrl.learner.compiled_head import compile_head
from raylrl.learner.head import ChunkedHead
from raylrl.learner.snapshot import restore, snapshot
from raylrl.learner.worker import Learner
from raylrl.records import Batch
from raylrl.store.checkpoints import SavedModel
from raylrl.sync.broadcast import BroadcastTransport

NO_BF16: Outcome = ("not run", "this GPU has no bf16, so a run computes in fp32 and does not use it")
MAX_GRADIENT_ERROR = {"float32": 1e-4, "bfloat16": 0.05}
MICRO_BATCH_TOKENS = 40  # So that a step has several.


def attention(learner: Learner, settings: Settings) -> Outcome:
    if not _has_bf16(learner):
        return NO_BF16
    device, plain = learner.model.device, learner.model.module.architecture.attention[0]
    kernel = fused if device.type == "cuda" else branch_by_branch
    kinds = plain, replace(plain, window=1), replace(plain, window=1, softcap=1), replace(plain, has_sinks=True)
    fault = next(filter(None, (kernel_fault(kernel, it, device, torch.bfloat16) for it in kinds)), None)
    return outcome(
        not fault,
        fault or f"{kernel.__name__} and its gradients match explicit attention in bf16, with windows, caps and sinks",
    )


def head(learner: Learner, settings: Settings, is_compiled: bool) -> Outcome:
    if not _has_bf16(learner):
        return NO_BF16
    compiler = None if is_compiled else lambda function: function
    fault = compile_head(ChunkedHead(torch.nn.Parameter(), []), learner.model.device, torch.bfloat16, compiler)
    return outcome(not fault, fault or "it and its gradients match a plain log-softmax, in bf16")


def zero_stage(learner: Learner, settings: Settings, stage: int) -> Outcome:
    return _gradient(learner, settings, may_offload=stage > 0, zero=stage)


def long_sequences(learner: Learner, settings: Settings) -> Outcome:
    """Any two workers split each pack. On a GPU, activations are offloaded too."""
    savings = {"sequence_parallel": dist.get_world_size(), "tiled_mlp": True, "offload_activations": True}
    return _gradient(learner, settings, may_offload=False, zero=3, **savings)


def _gradient(learner: Learner, settings: Settings, *, may_offload: bool, **sizes: Any) -> Outcome:
    examples, found = random_groups(), []
    plain = AutoModelForCausalLM.from_pretrained(settings.models["policy"].path, dtype=torch.float32)
    torch.cat([-it.advantage * naive_logprobs(plain, it) for it in examples]).mean().backward()
    expected = {name: it.grad.flatten() for name, it in plain.named_parameters()}
    usual = "bfloat16" if _has_bf16(learner) else "float32"
    for dtype, offload in dict.fromkeys([("float32", False), (usual, False), (usual, may_offload)]):
        other = _another(learner, settings, dtype, offload=offload, **sizes)
        other.trainer.step(Batch("rl", examples, lr=0))
        if other.notes():
            return outcome(False, " ".join(other.notes()))
        error = _relative_error(other, expected)
        found.append((error <= MAX_GRADIENT_ERROR[dtype], f"{error:.1g} in {dtype}{' with offload' * offload}"))
    where = f"on {dist.get_world_size()} workers over {dist.get_backend()}"
    errors = ", ".join(text for _, text in found)
    return outcome(all(it for it, _ in found), f"{where}, the gradient is off by {errors}")


def save_and_resume(learner: Learner, settings: Settings, place: str) -> Outcome:
    """At ZeRO 3 each rank reads only what it wrote, so the nodes need share no folder."""
    dtype = "bfloat16" if _has_bf16(learner) else "float32"
    unbroken, resumed = (_another(learner, settings, dtype, zero=3) for _ in range(2))
    unbroken.trainer.step(Batch("rl", random_groups(), lr=1e-2))
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, snapshot(unbroken.model, place)())
    restore(resumed.model, place, SavedModel.joined(of_ranks), with_reference=True)
    before = _masters(unbroken)
    for it in (unbroken, resumed):
        it.trainer.step(Batch("rl", random_groups(seed=1), lr=1e-2))
    error = _ratio_of_norms(_masters(resumed) - _masters(unbroken), _masters(unbroken) - before, learner)
    # A GPU sums gradients in an order that varies, and Adam magnifies that where they are near zero.
    limit = 0.05 if learner.model.device.type == "cuda" else 0
    return outcome(error <= limit, f"the next update is off an unbroken learner's by {error:.1g}")


def kill_in_next_broadcast(learner: Learner, engine: Any) -> None:
    """The engine dies once it has had two buckets."""
    transport = learner.transports.by_name[BroadcastTransport.name]
    assert isinstance(transport, BroadcastTransport)
    channel = transport.channel
    if channel:
        send, sent = channel.broadcast, list[None]()

        def broadcast(bucket: Tensor) -> None:
            sent.append(None)
            if len(sent) == 3:
                ray.kill(engine)
                time.sleep(2)  # Ray kills in the background.
            send(bucket)

        channel.broadcast = broadcast  # type: ignore[method-assign]


def _has_bf16(learner: Learner) -> bool:
    """Any CPU can compute in it, however slowly."""
    return learner.model.device.type == "cpu" or learner.model.dtype == torch.bfloat16


def _another(learner: Learner, settings: Settings, dtype: str, **sharding: Any) -> Learner:
    """With no momentum and no clipping, Adam's first moment is the very gradient that it was given."""
    own = {"dtype": dtype, "betas": (0, 0.999), "max_grad_norm": 0}
    changes = {"policy": own | {"learner": sharding | {"micro_batch_tokens": MICRO_BATCH_TOKENS}}}
    changed = Settings.model_validate(merge(settings.model_dump(), {"models": changes, "kl": {"coef": 0.1}}))
    other = Learner("policy", changed, [EOS], learner.model.device)
    other.reset_optimizer_and_reference()
    return other


def _relative_error(learner: Learner, expected: dict[str, Tensor]) -> float:
    held = [it.slice_of(learner.model.adam_state(it)["exp_avg"]) for it in learner.model.fragments()]
    plain = torch.cat([expected[it.name][it.start : it.start + len(it.values)] for it in held])
    return _ratio_of_norms(torch.cat([it.values.cpu() for it in held]) - plain, plain, learner)


def _masters(learner: Learner) -> Tensor:
    return torch.cat([it.slice_of(it.holder).values.cpu() for it in learner.model.fragments()])


def _ratio_of_norms(difference: Tensor, whole: Tensor, learner: Learner) -> float:
    """Each norm is taken over the shards of all ranks."""
    squares = torch.stack([difference.square().sum(), whole.square().sum()]).to(learner.model.device)
    dist.all_reduce(squares)
    return (squares[0] / squares[1]).sqrt().item()
