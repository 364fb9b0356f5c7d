"""The self-test's checks that run inside a learner's worker processes, on every rank at once.

A *learner* trains one model with DeepSpeed, and each of its worker processes is one rank of `torch.distributed`.
checks.py calls these functions by name. Each `check_` function gets the worker's own `Learner` and the run's settings,
even if it needs no settings. It returns an *outcome*: a status, and a sentence on what was measured.

The model is the self-test's tiny one. The *master weights* are the optimiser's fp32 copy of its weights. Under ZeRO,
each rank holds only a *fragment* of a tensor's master weights and Adam moments: one stretch of the flattened tensor.
"""

import time
from dataclasses import replace
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

from raylrl.commands.selftest.results import Outcome, pass_or_fail
from raylrl.commands.selftest.tiny import EOS, naive_logprobs, random_groups
from raylrl.config.overrides import deep_merge
from raylrl.config.settings import Settings
from raylrl.learner.attention import fused_attention, kernel_fault, per_branch_attention
from raylrl.learner.compiled_head import compile_head
from raylrl.learner.head import ChunkedHead
from raylrl.learner.snapshot import restore_checkpoint, take_snapshot
from raylrl.learner.worker import Learner
from raylrl.records import Batch, Example
from raylrl.store.checkpoints import SavedModel
from raylrl.sync.broadcast import BroadcastTransport

NO_BF16: Outcome = ("not run", "this GPU has no bf16, so a run computes in fp32 and does not use it")
MAX_GRADIENT_ERROR = {"float32": 1e-4, "bfloat16": 0.05}  # The error's norm, relative to the gradient's norm.
MICRO_BATCH_TOKENS = 40  # This is small, so that a step has several micro-batches.
RESUME_LR = 1e-2
# A GPU sums gradients in an order that varies, and Adam magnifies the difference where they are near zero.
MAX_RESUME_ERROR_ON_GPU = 0.05
BUCKETS_BEFORE_KILL = 2
KILL_DELAY_S = 2


def check_attention(learner: Learner, settings: Settings) -> Outcome:
    """Compares this device's attention kernel with the plain formula, on several kinds of attention layer."""
    if not _has_bf16(learner):
        return NO_BF16
    device = learner.model.device
    # The learner has two attention kernels for its packed sequences: one for GPUs, and one in plain torch for CPUs.
    kernel = fused_attention if device.type == "cuda" else per_branch_attention
    # This dataclass describes the model's first attention layer. The copies of it add a sliding window, a soft cap on
    # the attention scores, or attention sinks. A 1 only switches its feature on: the comparison chooses the real size.
    plain_layer = learner.model.module.architecture.attention_layers[0]
    layers = [
        plain_layer,
        replace(plain_layer, window=1),
        replace(plain_layer, window=1, softcap=1),
        replace(plain_layer, has_sinks=True),
    ]
    for layer in layers:
        fault = kernel_fault(kernel, layer, device, torch.bfloat16)  # This is None if the kernel matches.
        if fault:
            return "failed", fault
    detail = f"{kernel.__name__} and its gradients match explicit attention in bf16, with windows, caps and sinks"
    return "passed", detail


def check_chunked_head(learner: Learner, settings: Settings) -> Outcome:
    """Compares the output head that computes log-probs in chunks, uncompiled, with a plain log-softmax."""
    return _check_head(learner, compiler=lambda function: function)  # This "compiler" changes nothing.


def check_compiled_head(learner: Learner, settings: Settings) -> Outcome:
    """Compares the chunked output head, compiled as a run compiles it, with a plain log-softmax."""
    return _check_head(learner, compiler=None)


def _check_head(learner: Learner, compiler: Any) -> Outcome:
    """Checks the head's forward and backward functions as `compiler` wraps them. None means a run's own compiler."""
    if not _has_bf16(learner):
        return NO_BF16
    # Compiling a head also compares it with a plain log-softmax, and returns what differs, or None. The comparison
    # makes up its own random inputs, so this head needs neither a real weight nor stop tokens.
    empty_head = ChunkedHead(weight=torch.nn.Parameter(), stop_ids=[])
    fault = compile_head(empty_head, learner.model.device, torch.bfloat16, compiler)
    if fault:
        return "failed", fault
    return "passed", "it and its gradients match a plain log-softmax, in bf16"


def check_zero_stage(learner: Learner, settings: Settings, stage: int) -> Outcome:
    """Compares the gradient at this ZeRO stage with plain transformers'. Stage 0 cannot offload the optimiser."""
    return _check_gradient(learner, settings, {"zero": stage}, may_offload=stage > 0)


def check_long_sequences(learner: Learner, settings: Settings) -> Outcome:
    """Compares the gradient with plain transformers', with every setting that saves memory on long sequences.

    If there are two workers, they split each micro-batch's tokens. Activations are offloaded only on a GPU.
    """
    learner_settings = {
        "zero": 3,
        "sequence_parallel": dist.get_world_size(),
        "tiled_mlp": True,
        "offload_activations": True,
    }
    return _check_gradient(learner, settings, learner_settings, may_offload=False)


def _check_gradient(
    learner: Learner, settings: Settings, learner_settings: dict[str, Any], *, may_offload: bool
) -> Outcome:
    """Compares gradients in fp32, then in the dtype that a run would use, and then with the optimiser offloaded.

    The last comparison is made only if `may_offload` is true. `learner_settings` go under models.policy.learner.
    """
    examples = random_groups()  # These have random tokens and advantages, and are the same on every rank.
    expected_gradients = _plain_gradients(settings, examples)
    usual_dtype = _usual_dtype(learner)
    dtypes_and_offloads = [("float32", False)]
    if usual_dtype != "float32":
        dtypes_and_offloads.append((usual_dtype, False))
    if may_offload:
        dtypes_and_offloads.append((usual_dtype, True))

    has_passed = True
    error_texts = []
    for dtype, offload in dtypes_and_offloads:
        trial_learner = _new_learner(learner, settings, dtype, {"offload": offload} | learner_settings)
        _take_rl_step(trial_learner, examples, lr=0)  # This computes the gradient, and leaves the weights as they are.
        fallback_notes = trial_learner.notes()  # Each note says that an optimised kernel could not be used.
        if fallback_notes:
            return "failed", " ".join(fallback_notes)
        error = _relative_gradient_error(trial_learner, expected_gradients)
        is_close = error <= MAX_GRADIENT_ERROR[dtype]
        has_passed = has_passed and is_close
        error_text = f"{error:.1g} in {dtype}"
        if offload:
            error_text += " with offload"
        error_texts.append(error_text)
    workers = f"{dist.get_world_size()} workers over {dist.get_backend()}"
    return pass_or_fail(has_passed, f"on {workers}, the gradient is off by {', '.join(error_texts)}")


def _plain_gradients(settings: Settings, examples: list[Example]) -> dict[str, Tensor]:
    """Returns each parameter's policy gradient, flattened, as plain transformers computes it in fp32 on the CPU."""
    model = AutoModelForCausalLM.from_pretrained(settings.models["policy"].path, dtype=torch.float32)
    # At the first update PPO's ratio is 1, so its loss has the same gradient as this REINFORCE loss.
    token_losses = [-example.advantage * naive_logprobs(model, example) for example in examples]
    torch.cat(token_losses).mean().backward()
    return {name: parameter.grad.flatten() for name, parameter in model.named_parameters()}


def check_save_and_resume(learner: Learner, settings: Settings, checkpoint_folder: str) -> Outcome:
    """Checks that a learner that has loaded a checkpoint makes the same next update as the learner that saved it.

    At ZeRO stage 3 each rank reads only what it wrote, so the nodes need share no folder.
    """
    dtype = _usual_dtype(learner)
    original = _new_learner(learner, settings, dtype, {"zero": 3})
    resumed = _new_learner(learner, settings, dtype, {"zero": 3})
    _take_rl_step(original, random_groups(), lr=RESUME_LR)

    # This copies the rank's state. It returns a function that writes the copy, and returns a record of the files.
    write_snapshot = take_snapshot(original.model, checkpoint_folder)
    saved_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(saved_by_rank, write_snapshot())
    del write_snapshot  # It holds a copy of the learner's state.
    saved_by_all_ranks = SavedModel.merge_ranks(saved_by_rank)
    # The checkpoint also has the KL penalty's reference model, which the next update depends on.
    restore_checkpoint(resumed.model, checkpoint_folder, saved_by_all_ranks, with_reference=True)

    weights_at_checkpoint = _master_weights(original)
    _take_rl_step(original, random_groups(seed=1), lr=RESUME_LR)
    _take_rl_step(resumed, random_groups(seed=1), lr=RESUME_LR)
    original_weights = _master_weights(original)
    difference = _master_weights(resumed) - original_weights
    update = original_weights - weights_at_checkpoint
    error = _ratio_of_norms(difference, update, learner.model.device)
    max_error = MAX_RESUME_ERROR_ON_GPU if learner.model.device.type == "cuda" else 0
    return pass_or_fail(error <= max_error, f"the next update is off an unbroken learner's by {error:.1g}")


def kill_in_next_broadcast(learner: Learner, engine: Any) -> None:
    """Makes the next broadcast of weights kill `engine`, a Ray actor, once a few buckets of tensors have been sent.

    The learner sends its weights to the inference engines in flat buckets, one `channel.broadcast` call for each.
    """
    transport = learner.transports.by_name[BroadcastTransport.name]
    assert isinstance(transport, BroadcastTransport)
    channel = transport.channel
    if not channel:  # The channel is the process group with the engines. Only the rank that sends has one.
        return
    real_broadcast = channel.broadcast
    buckets_sent = 0

    def broadcast(bucket: Tensor) -> None:
        nonlocal buckets_sent
        if buckets_sent == BUCKETS_BEFORE_KILL:
            ray.kill(engine)
            time.sleep(KILL_DELAY_S)  # Ray kills in the background.
        buckets_sent += 1
        real_broadcast(bucket)

    channel.broadcast = broadcast  # type: ignore[method-assign]


def _take_rl_step(learner: Learner, examples: list[Example], lr: float) -> None:
    """Trains on `examples` for one step, with the RL loss."""
    learner.trainer.step(Batch("rl", examples, lr=lr))


def _has_bf16(learner: Learner) -> bool:
    """Returns whether the learner's device computes in bf16. Any CPU can, however slowly."""
    return learner.model.device.type == "cpu" or learner.model.dtype == torch.bfloat16


def _usual_dtype(learner: Learner) -> str:
    """Returns the dtype that a run on a GPU would choose, which is bf16 wherever the device can compute in it."""
    return "bfloat16" if _has_bf16(learner) else "float32"


def _new_learner(learner: Learner, settings: Settings, dtype: str, learner_settings: dict[str, Any]) -> Learner:
    """Returns a further learner on the same device, with these changes to the settings under models.policy.learner.

    The new learner has no momentum and no clipping, so Adam's first moment equals the gradient of its last step. The
    learner also has a KL penalty, so that it keeps a reference model.
    """
    policy_changes = {
        "dtype": dtype,
        "betas": (0, 0.999),
        "max_grad_norm": 0,  # This turns clipping off.
        "learner": learner_settings | {"micro_batch_tokens": MICRO_BATCH_TOKENS},
    }
    changes = {"models": {"policy": policy_changes}, "kl": {"coef": 0.1}}
    changed_settings = Settings.model_validate(deep_merge(settings.model_dump(), changes))
    stop_ids = [EOS]
    new_learner = Learner("policy", changed_settings, stop_ids, learner.model.device)
    new_learner.reset_optimizer_and_reference()  # This stores the present weights as the reference model.
    return new_learner


def _relative_gradient_error(learner: Learner, expected_gradients: dict[str, Tensor]) -> float:
    """Returns the norm of the error in the learner's last gradient, divided by the expected gradient's norm.

    The gradient is read from Adam's first moment, so the learner must come from `_new_learner`.
    """
    actual_pieces = []
    expected_pieces = []
    for fragment in learner.model.fragments():
        # DeepSpeed stores many fragments in one flat buffer, and `view_in` cuts this fragment's part out of it.
        # That part has its `values`, its tensor's `name`, and its `start` within the flattened tensor.
        first_moments = learner.model.adam_state(fragment)["exp_avg"]
        gradient = fragment.view_in(first_moments)
        actual_pieces.append(gradient.values.cpu())
        end = gradient.start + len(gradient.values)
        expected_pieces.append(expected_gradients[gradient.name][gradient.start : end])
    expected = torch.cat(expected_pieces)
    return _ratio_of_norms(torch.cat(actual_pieces) - expected, expected, learner.model.device)


def _master_weights(learner: Learner) -> Tensor:
    """Returns a copy of this rank's share of the optimiser's fp32 weights, as one flat tensor on the CPU."""
    pieces = [fragment.master_weights().values.cpu() for fragment in learner.model.fragments()]
    return torch.cat(pieces)


def _ratio_of_norms(numerator: Tensor, denominator: Tensor, device: torch.device) -> float:
    """Returns the ratio of two vectors' norms, where each rank holds a part of each vector."""
    sums_of_squares = torch.stack([numerator.square().sum(), denominator.square().sum()]).to(device)
    dist.all_reduce(sums_of_squares)
    numerator_squares, denominator_squares = sums_of_squares
    return (numerator_squares / denominator_squares).sqrt().item()
