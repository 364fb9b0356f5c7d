from dataclasses import replace

import numpy as np
import pytest
import torch

from raylrl.commands.selftest.tiny import random_groups, tiny_model
from raylrl.config.models import Sampling
from raylrl.learner.custom import CustomAdvantage
from raylrl.records import Batch, Reply
from tests.support.batches import examples_of
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, naive_gradients, relative_error, trainer_of
from tests.support.local import PLAIN_TASK, job_of
from tests.support.messages import lines_naming

EXAMPLE = PLAIN_TASK.with_name("custom_loss.py")
MINE = """
def everything(logprobs, old_logprobs, sampler_logprobs, reference_logprobs, advantages, kl_coef):
    correction = (old_logprobs - sampler_logprobs).exp().clamp(max=2)
    surrogate = -(logprobs - old_logprobs).exp() * advantages * correction
    return surrogate + kl_coef * (logprobs - reference_logprobs) ** 2 / 2

def imitation(logprobs, **others):
    return -logprobs

def summed(logprobs): return logprobs.sum()
def detached(advantages): return advantages
def unknown(logits): return logits
def broken(**others): return 1 / 0
def not_finite(rewards): return rewards.log()
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def second_gradient(llama, *words):
    """Of a step that starts away from the reference."""
    trainer = trainer_of(llama, *SHOW_GRADIENTS, "kl.coef=0.3", *words)
    trainer.reset_optimizer_and_reference()
    examples = [
        example.with_arrays({"sampler_logprobs": np.full(example.trained_tokens, -6.5, np.float32)})
        for example in random_groups()
    ]
    trainer.step(Batch("sft", examples, 1e-3))
    metrics = trainer.step(Batch("rl", examples, 1e-3))
    return gradients_seen(trainer), metrics


@pytest.mark.parametrize("words", [["loss.aggregate=sequence_mean"], ["batch.passes=2", "loss.dual_clip=null"]])
def test_grpo_as_a_custom_loss_gives_the_built_in_gradient(process_group, llama, words):
    expected, built_in = second_gradient(llama, *words)
    actual, metrics = second_gradient(llama, *words, f"loss.custom={EXAMPLE}:loss")
    assert relative_error(actual, expected) < 1e-5
    assert metrics["tokens_computed"] == built_in["tokens_computed"]


def test_a_loss_that_names_the_reference_and_the_sampler_applies_each_alone(process_group, llama, mine):
    actual, metrics = second_gradient(llama, f"loss.custom={mine}:everything")
    assert relative_error(actual, second_gradient(llama)[0]) < 1e-5
    assert metrics["kl"] > 0.01


def test_a_custom_loss_is_normalised_over_the_whole_batch_and_sees_replies_with_no_advantage(
    process_group, llama, mine
):
    trainer = trainer_of(
        llama, *SHOW_GRADIENTS, f"loss.custom={mine}:imitation", "models.policy.learner.micro_batch_tokens=20"
    )
    trainer.step(Batch("rl", [replace(example, advantage=0.0) for example in random_groups()], 1e-3))
    expected = naive_gradients(tiny_model(), [replace(example, advantage=1.0) for example in random_groups()])
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


@pytest.mark.parametrize("rewards", [[1.0, 0.0, 0.25], [0.5]])
def test_grpo_as_a_custom_advantage_gives_the_built_in_ones(rewards):
    job = job_of(f"advantage.custom={EXAMPLE}:advantage", task=PLAIN_TASK)
    found = []
    for custom in (None, CustomAdvantage(job.user_function(job.settings.advantage.custom), job.settings)):
        group = [
            Reply("policy", "", "stop", prompt_ids=[1], token_ids=[2], sampling_settings=Sampling(), reward=reward)
            for reward in rewards
        ]
        examples = examples_of([group], job.settings, custom=custom).values()
        found.append(torch.tensor([example.advantage for example in examples]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        ("loss.custom={}:summed", ["shape []", "each token"]),
        ("loss.custom={}:detached", ["no gradient"]),
        ("loss.custom={}:unknown", ["asks for logits", "logprobs, "]),
        ("loss.custom={}:everything", ["kl.coef", "above 0"]),
        ("loss.custom={}:broken", ["line 13, in broken"]),
        ("loss.custom={}:sumed", ["Did you mean summed?"]),
        ("loss.custom={}", ["./file.py:function"]),
        ("advantage.custom={}:not_finite", ["rewards [0.0, 1.0, 0.5]"]),
        ("advantage.custom={}:not_finite algo=ppo", ["no groups"]),
    ],
)
def test_a_faulty_function_is_refused_before_any_weights_load(raylrl, llama, mine, words, facts):
    rows = PLAIN_TASK.with_name("questions.jsonl")
    result = raylrl(
        "run",
        f"task={PLAIN_TASK}",
        "profile=cpu",
        f"data.train={rows}",
        f"models.policy.path={llama}",
        *words.format(mine).split(),
    )
    assert result.status == 2
    assert lines_naming(result.err, *facts)
    assert "custom.py" not in result.err
