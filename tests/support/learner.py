"""A learner in the test's own process, and GRPO written out plainly to compare it with."""

import torch
from deepspeed.utils import safe_get_full_optimizer_state

from raylrl.commands.selftest.tiny import EOS, naive_logprobs
from raylrl.learner.worker import Learner
from raylrl.training.batches import token_kl, with_token_advantages
from tests.support.local import PLAIN_TASK, job_of

# With no momentum and no clipping, Adam's first moment is the very gradient that it was given.
SHOW_GRADIENTS = ("models.policy.betas=[0,0.999]", "models.policy.max_grad_norm=0")


def trainer_of(folder, *words):
    job = job_of(f"models.policy.path={folder}", "models.policy.dtype=float32", *words, task=PLAIN_TASK)
    torch.manual_seed(0)
    return Learner(
        "policy", job.settings, [EOS], torch.device("cpu"), job.user_function(job.settings.loss.custom)
    ).trainer


def with_targets(trainer, examples, kl_coef=None):
    """The examples as the driver hands them over under PPO and REINFORCE++."""
    settings = trainer.settings
    scores = trainer.compute_logprobs(examples, settings.batch.minibatches, with_reference=bool(settings.kl.coef))
    return with_token_advantages(examples, scores, settings, settings.kl.coef if kl_coef is None else kl_coef)


def reply_kls(trainer, examples):
    return [
        token_kl(scores, trainer.settings).sum().item()
        for scores in trainer.compute_logprobs(examples, 1, with_reference=True)
    ]


def gradients_seen(trainer):
    head = trainer.model.module.value_head
    return gradients_of(trainer.model, dict(head.named_parameters("value_head")) if head else {})


def gradients_of(model, further=None):
    tensors = model._tensors | (further or {})
    if model.zero_stage == 0:
        return {
            name: model._optimizer.state[model._masters[tensor]]["exp_avg"].clone() for name, tensor in tensors.items()
        }
    if (
        model.zero_stage < 3 and further
    ):  # DeepSpeed links its getters after the first group's step, too soon for a second.
        model.engine.optimizer._relink_hp_params_optimizer_state()
    return {name: safe_get_full_optimizer_state(tensor, "exp_avg").clone() for name, tensor in tensors.items()}


def weights_of(trainer):
    return {name: trainer.model.whole_master_weight(name).clone() for name in trainer.model.trained_shapes}


def naive_gradients(model, examples, *, aggregate="token_mean", reference=None, kl_coef=0.0, cap=2.0):
    per_sequence = []
    for example in examples:
        logprobs = naive_logprobs(model, example)
        losses = -example.advantage * logprobs
        if "sampler_logprobs" in example.arrays:
            sampler_logprobs = torch.tensor(example.arrays["sampler_logprobs"])
            losses = losses * (logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)
        if reference is not None:
            losses = losses + kl_coef * 0.5 * (logprobs - naive_logprobs(reference, example).detach()) ** 2
        per_sequence.append(losses)
    loss = {
        "token_mean": torch.cat(per_sequence).mean(),
        "sequence_mean": torch.stack([losses.mean() for losses in per_sequence]).mean(),
        "sequence_sum": torch.stack([losses.sum() for losses in per_sequence]).mean(),
    }[aggregate]
    names, tensors = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, tensors), strict=True))


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    difference = torch.cat([(actual[name] - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([tensor.flatten() for tensor in expected.values()]).norm()).item()
