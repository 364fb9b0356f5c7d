"""Importance correction under top-k, top-p and a repetition penalty, against transformers' own processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.actors.vllm_engine import VllmEngine
from raylrl.algos.truncation import logprobs_after_top_k_top_p
from raylrl.commands.selftest.tiny import EOS, save, tiny_model
from raylrl.config.models import Sampling
from raylrl.learner import replay
from raylrl.learner.logprobs import FastPathObstacles, LogProbModel
from raylrl.records import Batch, Reply, Request
from raylrl.training.batches import example_of
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of, with_targets
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import gap

PROMPT = list(range(10, 200))
SAMPLINGS = [
    Sampling(temperature=0.7, top_p=0.8),
    Sampling(temperature=0.6, top_k=20, top_p=0.95, min_tokens=4),
    Sampling(top_k=5),
    Sampling(repetition_penalty=1.3),
    Sampling(temperature=1.4, top_p=0.5, repetition_penalty=1.2),
    Sampling(temperature=0, repetition_penalty=1.5),
    Sampling(),
]


def drawn_from(model, ids, sampling, may_stop=True):
    """The probability of each next token, as transformers' `generate` would sample it."""
    context = torch.tensor([ids])
    logits = model(context).logits[:, -1].detach().double()
    if not may_stop:
        logits[:, EOS] = -torch.inf
    if sampling.repetition_penalty != 1:
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(context, logits)
    if sampling.temperature == 0:
        return torch.nn.functional.one_hot(logits.argmax(), logits.shape[1]).double()
    logits = logits / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(context, logits)
    return TopPLogitsWarper(sampling.top_p)(context, logits).softmax(-1)[0]


def example_for(prompt, token_ids, logprobs, sampling, advantage=1.0):
    tokens = {"prompt_ids": prompt, "token_ids": token_ids, "logprobs": logprobs}
    return example_of(
        Reply("policy", "", "stop", sampling_settings=sampling, reward=0.0, advantage=advantage, **tokens)
    )


def stale_model():
    model = tiny_model()
    for weight in model.parameters():
        weight.data += 0.008 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("sampling", SAMPLINGS[:5])
def test_a_stale_samplers_expected_gradient_is_a_fresh_ones_on_the_tokens_that_both_can_draw(
    llama, process_group, sampling
):
    """Every token that the stale sampler can draw is in the batch, with its probability folded into its advantage."""
    sampling, model = sampling.with_changes({"min_tokens": 0}), tiny_model()
    stale = drawn_from(stale_model(), PROMPT, sampling)
    fresh = drawn_from(model, PROMPT, sampling)
    advantages = torch.randn(len(stale)).double()
    tokens = stale.nonzero()[:, 0].tolist()
    examples = []
    for token in tokens:
        weight = len(tokens) * stale[token] * advantages[token]
        examples.append(example_for(PROMPT, [token], [stale[token].log().item()], sampling, weight.item()))
    trainer = trainer_of(llama, *SHOW_GRADIENTS, "loss.importance_cap=1000", "kl.coef=0")
    metrics = trainer.step(Batch("rl", examples, lr=0))

    logprobs = (model(torch.tensor([PROMPT])).logits[0, -1] / sampling.temperature).log_softmax(-1)
    (-fresh * advantages * logprobs)[tokens].sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-4
    assert metrics["importance_masked"] == pytest.approx((fresh[tokens] == 0).float().mean().item())
    assert 0.02 < metrics["logprob_gap"] < 1


@pytest.mark.parametrize(
    "obstacles", [FastPathObstacles(), FastPathObstacles("not tried", "not tried")], ids=["chunked", "unchunked"]
)
def test_a_pack_of_trajectories_is_replayed_block_by_block(monkeypatch, obstacles):
    monkeypatch.setitem(replay.LOGITS_PER_BLOCK, "cpu", 1000)
    model = tiny_model()
    examples = []
    expected = []
    for number, sampling in enumerate(SAMPLINGS if not obstacles.packing_obstacle else SAMPLINGS[4:5]):
        ids = PROMPT[: 30 + number]
        for _ in range(2):
            ids = [*ids, 5, 6]  # What the model is told before each of its turns.
            for place in range(3):
                probabilities = drawn_from(model, ids, sampling, may_stop=place >= sampling.min_tokens)
                ids.append(torch.multinomial(probabilities, 1).item())
                expected.append(probabilities[ids[-1]].log())
        example = example_for(ids[:-8], ids[-8:], [], sampling)
        observations = ((len(ids) - 5, len(ids) - 3),)
        examples.append(replace(example, observations=observations, arrays={"sampler_logprobs": np.zeros(6)}))
    module = LogProbModel(tiny_model(), [EOS], obstacles)
    replayed = replay.SamplingReplay.of(examples, torch.device("cpu"))
    module(replace(module.pack_examples(examples), replay=replayed))
    assert gap(replayed.logprobs, torch.stack(expected)) < 1e-4
    assert not replayed.is_cut_off.any()


def test_a_nucleus_wider_than_the_sorted_candidates_is_within_its_bound():
    logits = torch.randn(1, 2000, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(0.9)(None, logits).log_softmax(-1)[0]
    per_token = {"targets": torch.arange(2000), "top_ks": torch.zeros(2000).long(), "top_ps": torch.full([2000], 0.9)}
    logprobs, is_cut_off = logprobs_after_top_k_top_p(logits.expand(2000, -1), **per_token, candidates=100)
    assert is_cut_off.tolist() == expected.isinf().tolist()
    assert gap(logprobs[~is_cut_off], expected[~is_cut_off]) < 1 / 100
    assert logprobs.isfinite().all()


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
async def test_an_engines_gap_is_zero_under_any_sampling_until_its_weights_are_stale(
    llama, tmp_path, process_group, engine
):
    words = f"path={llama}", "dtype=float32", f"engine={engine}", "max_model_len=512"
    settings = job_of(*(f"models.policy.{word}" for word in words), task=PLAIN_TASK).settings
    sampler = (VllmEngine if engine == "vllm" else TransformersEngine)("policy", settings, is_trained=False)
    await sampler.start()
    batches = []
    try:
        for sampling in SAMPLINGS:
            completions = await sampler.generate(Request(PROMPT, 4, sampling.with_token_limit(12), seed=0))
            batches.append(
                [example_for(PROMPT, completion.token_ids, completion.logprobs, sampling) for completion in completions]
            )
    finally:
        if engine == "vllm":
            sampler.stop()
    same = trainer_of(llama)
    moved = trainer_of(save(stale_model(), tmp_path))
    for sampling, examples in zip(SAMPLINGS, batches, strict=True):
        metrics = same.step(Batch("rl", examples, lr=0))
        assert metrics["logprob_gap"] < 1e-4 and metrics["importance_masked"] == 0, sampling
        assert moved.step(Batch("rl", examples, lr=0))["logprob_gap"] > 0.01, sampling


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_later_updates_of_a_step_keep_the_weights_from_before_its_first(llama, process_group, algo):
    sampling, examples = SAMPLINGS[1].with_changes({"min_tokens": 0}), []
    probabilities = drawn_from(tiny_model(), PROMPT, sampling)
    for token in probabilities.nonzero()[:, 0].tolist():
        example = example_for(PROMPT, [token], [np.log(probabilities[token].item())], sampling)
        examples.append(replace(example, reward=token % 2))
    trainer = trainer_of(llama, f"algo={algo}", "kl.coef=0", "batch.minibatches=2", "batch.passes=2")
    metrics = trainer.step(Batch("rl", with_targets(trainer, examples) if algo == "ppo" else examples, lr=1e-2))
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["importance_masked"] == 0 < metrics["clip_fraction"]
