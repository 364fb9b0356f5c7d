"""PPO written out plainly, one reply and one token at a time."""

from dataclasses import replace

import numpy as np
import torch

from raylrl.commands.selftest.tiny import naive_logprobs
from tests.support.learner import SHOW_GRADIENTS, trainer_of

GAMMA, LAMBDA, VALUE_COEF = 0.9, 0.8, 0.3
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
    return [replace(it, reward=it.advantage, advantage=0.0) for it in examples]


class Critic(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.weight, self.bias = model, *map(torch.nn.Parameter, (VALUE_WEIGHT.clone(), torch.zeros(1)))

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
        old, values = (it.detach() for it in critic(example))
        rewards = -kl_coef * (old - (naive_logprobs(reference, example).detach() if reference else old)).numpy()
        rewards[-1] += example.reward
        deltas = rewards + GAMMA * np.append(values[1:].numpy(), 0) - values.numpy()
        sums = [sum((GAMMA * LAMBDA) ** k * it for k, it in enumerate(deltas[t:])) for t in range(len(deltas))]
        found.append((old, values, torch.tensor(sums).float()))
    everything = torch.cat([it for _, _, it in found])
    return [(old, values, (it - everything.mean()) / everything.std(), it + values) for old, values, it in found]


def naive_ppo_loss(critic, examples, targets):
    losses = []
    for example, (old, old_values, advantages, returns) in zip(examples, targets, strict=True):
        logprobs, values = critic(example)
        ratio, clipped = (logprobs - old).exp(), values.clamp(old_values - 0.2, old_values + 0.2)
        policy = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        value = 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2)
        losses.append(policy + VALUE_COEF * value)
    return torch.cat(losses).mean()


def naive_ppo(critic, examples, reference=None, kl_coef=0.2):
    """The first update's gradients, and each example's mean advantage."""
    targets, tensors = naive_targets(critic, examples, reference, kl_coef), critic.tensors()
    gradients = torch.autograd.grad(naive_ppo_loss(critic, examples, targets), list(tensors.values()))
    return dict(zip(tensors, gradients, strict=True)), [it[2].mean().item() for it in targets]
