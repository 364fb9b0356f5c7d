from dataclasses import replace

import numpy as np
import pytest

from raylrl.commands.selftest.tiny import EOS, naive_logprobs, tiny_model
from raylrl.learner.logprobs import LogProbModel
from raylrl.records import Batch, Example
from tests.support.learner import (
    SHOW_GRADIENTS,
    gradients_seen,
    naive_gradients,
    relative_error,
    trainer_of,
    with_targets,
)
from tests.support.models import gap

IDS = np.random.default_rng(0).integers(3, 300, 30)
WHOLE = Example(IDS, 5, advantage=0.7, min_tokens=2, observations=((9, 15), (18, 26)))
TURNS = [Example(IDS[:end], start, advantage=0.7, min_tokens=2) for start, end in ((5, 9), (15, 18), (26, 30))]


@pytest.mark.parametrize("kind", [{}, {"kind": "mistral", "sliding_window": 8}], ids=["packed", "unpacked"])
def test_a_trajectory_is_computed_once_and_gives_its_turns_log_probs(kind):
    model = tiny_model(**kind)
    module = LogProbModel(model, [EOS])
    tree = module.pack_examples([WHOLE])
    expected = []
    for turn in TURNS:
        expected += naive_logprobs(tiny_model(**kind), turn).tolist()
    assert gap(module(tree)[0], expected) < 1e-5 and len(tree.input_ids) == len(IDS) - 1


def test_observations_get_no_gradient_and_a_trajectory_is_one_sequence(process_group, llama):
    trainer = trainer_of(llama, *SHOW_GRADIENTS, "loss.aggregate=sequence_sum")
    other = Example(IDS[::-1].copy(), 20)
    assert trainer.step(Batch("rl", [WHOLE, other], 1e-3))["tokens_trained"] == 11 + 10
    by_turn = naive_gradients(tiny_model(), [*TURNS, other], aggregate="sequence_sum")
    expected = {name: gradient * 4 / 2 for name, gradient in by_turn.items()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-5


def test_an_observation_changes_no_actions_return(process_group, llama):
    found = []
    for example in (WHOLE, Example(IDS[:16], 5)):
        trainer = trainer_of(llama, "algo=reinforce_pp", "kl.coef=0", "ppo.gamma=0.8")
        examples = with_targets(trainer, [replace(example, reward=1.0), Example(IDS[:9], 5, reward=0.5)])
        found.append([example.advantage for example in examples])
    assert found[0] == pytest.approx(found[1]) and found[0][0] != 0
