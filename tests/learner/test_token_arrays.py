"""An array that an engine writes reaches the loss, though nothing in between knows its name."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from raylrl.actors.stop_strings import StopStrings
from raylrl.commands.selftest.tiny import naive_logprobs, tiny_model
from raylrl.config.models import Sampling
from raylrl.learner.custom import CustomLoss
from raylrl.learner.micro_batches import micro_batches_of_this_rank
from raylrl.records import SAMPLER_LOGPROBS, Batch, Completion, Episode, Example, Reply, TokenSequence
from raylrl.rollout.context import EpisodeContext
from raylrl.rollout.pool_client import PoolClient
from raylrl.training.batches import chains_of, example_of, scored_groups
from tests.support.batches import examples_of
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.local import PLAIN_TASK, job_of

LOSSES = """
def by_route(logprobs, sampler_logprobs, token_arrays):
    routes = token_arrays["routes"]  # [tokens, layers, experts per token]
    return -logprobs * routes[:, 1, 0] / 100 * (routes[:, 1, 0] >= 0)

def forwarding(**offered):
    return fixed(**offered)

def fixed(logprobs, old_logprobs, ratios, advantages, entropies, sampler_logprobs, reference_logprobs, lengths, clip,
          clip_high, dual_clip, kl_coef):
    return -logprobs
"""


def routes_of(token_id):
    """Made-up expert routes, which a test can work out again from the token alone."""
    return np.array([[0, 1, 2], [token_id, 3, 4]], np.int16)


def context_with_routing_engine(folder):
    """Its engine writes `routes` for every reply but "plain". The test adds its replies to the returned list."""
    job = job_of(f"models.policy.path={folder}", "models.policy.sampling.max_tokens=50", task=PLAIN_TASK)
    chat = job.chat("policy")
    texts = []

    class RoutingEngine(PoolClient):
        async def call(self, pool, method, arguments, **routing):
            text = texts.pop(0)
            tokens = TokenSequence()
            for token_id in chat.encode_reply(text):
                values = {SAMPLER_LOGPROBS: -1.0}
                if text != "plain":
                    values["routes"] = routes_of(token_id)
                tokens.append(token_id, 0, values)
            return [StopStrings(["#"], chat.decode).cut_after_first(Completion("stop", tokens))]

    return EpisodeContext(job, RoutingEngine(job.settings), "1-0"), texts


@pytest.mark.parametrize("micro_batch_tokens", [20, 2000])
async def test_a_loss_reads_an_array_that_an_engine_wrote(process_group, llama, tmp_path, micro_batch_tokens):
    dialogues = [["one", "two, and more", "three"], ["plain", "cut # here"], ["plain"], ["alone"]]
    ctx, texts = context_with_routing_engine(llama)
    replies = []
    for dialogue in dialogues:
        texts += dialogue
        (reply,) = await ctx.model("policy").sample("Begin.")
        for _ in dialogue[1:]:
            reply = await ctx.model("policy").extend(reply, "Go on.")
        reply.reward = 0.0
        replies.append(reply)
    assert replies[1].text == "cut #"
    episode = pickle.loads(pickle.dumps(Episode("1-0", "row", {}, replies)))

    (tmp_path / "losses.py").write_text(LOSSES)
    words = (
        f"loss.custom={tmp_path}/losses.py:by_route",
        f"models.policy.learner.micro_batch_tokens={micro_batch_tokens}",
    )
    trainer = trainer_of(llama, *SHOW_GRADIENTS, *words)
    examples = list(examples_of(scored_groups("policy", [episode]), trainer.settings).values())
    assert [len(example.turns) for example in examples] == [3, 2, 1, 1]
    trainer.step(Batch("rl", pickle.loads(pickle.dumps(examples)), lr=0))

    model = tiny_model()
    losses = []
    for reply in replies:
        for turn in reply.turns:
            logprobs = naive_logprobs(model, Example(np.array(turn.prompt_ids + turn.token_ids), len(turn.prompt_ids)))
            weights = 0 if turn.text == "plain" else torch.tensor(turn.token_ids) / 100
            losses.append(-logprobs * weights)
    torch.cat(losses).mean().backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.5], np.array([np.nan, 0.5], np.float32)),
        ([[7, 8]], np.array([[-1, -1], [7, 8]])),
        ([True], np.array([False, True])),
        (np.array([7], np.uint8), np.array([255, 7], np.uint8)),
    ],
)
def test_a_turn_that_lacks_an_array_gets_blanks(values, expected):
    fields = {"sampling_settings": Sampling(), "reward": 0.0}
    first = Reply("policy", "", "stop", prompt_ids=[1], token_ids=[2], **fields)
    tokens = TokenSequence([4], {"extra": values})
    last = Reply("policy", "", "stop", prompt_ids=[1, 2, 3], tokens=tokens, earlier=[first], **fields)
    (chain,) = chains_of(last)
    np.testing.assert_array_equal(example_of(last, chain).arrays["extra"], expected, strict=True)


def test_an_array_of_the_wrong_length_is_refused_by_name():
    with pytest.raises(ValueError, match=r"routes.*1 values.*2 tokens"):
        TokenSequence([4, 5], {"routes": [0]}).numpy_arrays()


def test_a_rank_with_no_work_gets_zeros_for_every_array(process_group, llama, monkeypatch):
    model = trainer_of(llama).model
    monkeypatch.setattr(model.module, "plan_micro_batches", lambda *arguments, **options: [[[0], []]])
    example = Example(np.array([4, 5, 6]), 1, arrays={"top_logprobs": np.ones((2, 3), np.float32)})
    _, filler = micro_batches_of_this_rank(model, [example], range(1), [0], "token_mean", max_tokens=100)
    assert filler.is_filler
    assert filler.tokens.arrays["top_logprobs"].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("name", ["by_route", "forwarding"])
def test_the_arrays_do_not_upset_the_trial_of_a_loss(tmp_path, name):
    (tmp_path / "losses.py").write_text(LOSSES)
    job = job_of(f"loss.custom={tmp_path}/losses.py:{name}", task=PLAIN_TASK)
    CustomLoss(job.user_function(job.settings.loss.custom), job.settings).try_out()


def test_a_replys_token_fields_are_its_own_and_keep_their_order():
    reply = Reply("policy", "hi", "stop", "id", "group", None, [], [1], [2, 3], [-1.0, -2.0], [7], Sampling())
    assert reply.tokens == TokenSequence([2, 3], {SAMPLER_LOGPROBS: [-1.0, -2.0]}, versions=[7])
    shorter = replace(reply, token_ids=[2], logprobs=[-1.0], teacher_logprobs=[-3.0])
    assert (shorter.token_ids, shorter.logprobs, shorter.teacher_logprobs) == ([2], [-1.0], [-3.0])
    assert (reply.token_ids, reply.logprobs, reply.teacher_logprobs) == ([2, 3], [-1.0, -2.0], [])
    assert reply.under("Another prompt.").tokens == TokenSequence([2, 3], versions=[7])
