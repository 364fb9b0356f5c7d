"""PPO written out plainly, one reply and one token at a time."""

from dataclasses import replace

import numpy as np
import torch

from raylrl.commands.selftest.tiny import naive_logprobs
from tests.support.learner import SHOW_GRADIENTS, trainer_of

GAMMA = 0.9
LAMBDA = 0.8
VALUE_COEF = 0.3
VALUE_WEIGHT = torch.linspace(-0.1, 0.1, 64)


def ppo_trainer_of(folder, *words):
    """Its value head starts as `Critic`'s does, as a head of zeros would hide faults."""
    from raylrl.learner import head

    ppo = f"ppo.gamma={GAMMA}", f"ppo.lam={LAMBDA}", f"ppo.value_coef={VALUE_COEF}", "warmup.max_grad_norm=0.03"
    begin = head.ValueHead.__init__

    def begin_with_weights(self, width):
        begin(self, width)
        self.weight.data.copy_(VALUE_WEIGHT)

    head.ValueHead.__init__ = begin_with_weights
    try:
        trainer = trainer_of(folder, "algo=ppo", "batch.passes=1", "kl.coef=0.2", *ppo, *SHOW_GRADIENTS, *words)
    finally:
        head.ValueHead.__init__ = begin
    trainer.reset_optimizer_and_reference()
    return trainer


def with_rewards(examples):
    return [replace(example, reward=example.advantage, advantage=0.0) for example in examples]


class Critic(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.weight = torch.nn.Parameter(VALUE_WEIGHT.clone())
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, example):
        ids = torch.tensor(example.ids).long()[None]
        hidden = self.model.base_model(ids).last_hidden_state[0, example.prompt_length - 1 : -1]
        return naive_logprobs(self.model, example), hidden @ self.weight + self.bias

    def tensors(self):
        return dict(self.model.named_parameters()) | {"value_head.weight": self.weight, "value_head.bias": self.bias}


def naive_targets(critic, examples, reference=None, kl_coef=0.2):
    """For each example: old log-probs, old values, whitened advantages and returns."""
    found = []
    for example in examples:
        old, values = (tensor.detach() for tensor in critic(example))
        reference_logprobs = naive_logprobs(reference, example).detach() if reference else old
        rewards = -kl_coef * (old - reference_logprobs).numpy()
        rewards[-1] += example.reward
        deltas = rewards + GAMMA * np.append(values[1:].numpy(), 0) - values.numpy()
        sums = []
        for start in range(len(deltas)):
            sums.append(sum((GAMMA * LAMBDA) ** distance * delta for distance, delta in enumerate(deltas[start:])))
        found.append((old, values, torch.tensor(sums).float()))
    all_advantages = torch.cat([advantages for _, _, advantages in found])
    targets = []
    for old, values, advantages in found:
        whitened = (advantages - all_advantages.mean()) / all_advantages.std()
        targets.append((old, values, whitened, advantages + values))
    return targets


def naive_ppo_loss(critic, examples, targets):
    losses = []
    for example, (old, old_values, advantages, returns) in zip(examples, targets, strict=True):
        logprobs, values = critic(example)
        ratio = (logprobs - old).exp()
        clipped = values.clamp(old_values - 0.2, old_values + 0.2)
        policy = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        value = 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2)
        losses.append(policy + VALUE_COEF * value)
    return torch.cat(losses).mean()


def naive_ppo(critic, examples, reference=None, kl_coef=0.2):
    """The first update's gradients, and each example's mean advantage."""
    targets = naive_targets(critic, examples, reference, kl_coef)
    tensors = critic.tensors()
    gradients = torch.autograd.grad(naive_ppo_loss(critic, examples, targets), list(tensors.values()))
    return dict(zip(tensors, gradients, strict=True)), [advantages.mean().item() for _, _, advantages, _ in targets]
