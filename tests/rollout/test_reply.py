"""A `Reply` behaves as a plain dataclass of lists, although those lists are stored in its `tokens`."""

import copy
import dataclasses
import pickle
from collections.abc import Callable

import pytest

from raylrl import Reply


def sampled_reply() -> Reply:
    return Reply("policy", "Yes.", "stop", "1-0/0.0", "0", None, [], [1, 2], [3, 4], [-0.5, -1.0], [7])


def rebuilt_from_a_dictionary(reply: Reply) -> Reply:
    return Reply(**dataclasses.asdict(reply))


def unpickled(reply: Reply) -> Reply:
    return pickle.loads(pickle.dumps(reply))


@pytest.mark.parametrize(
    "copy_of", [copy.copy, copy.deepcopy, dataclasses.replace, rebuilt_from_a_dictionary, unpickled]
)
def test_a_copy_has_the_same_lists_and_can_be_given_others(copy_of: Callable[[Reply], Reply]) -> None:
    reply = sampled_reply()
    reply.tokens.arrays["routes"] = [5, 6]

    duplicate = copy_of(reply)
    assert (duplicate.token_ids, duplicate.logprobs, duplicate.versions) == ([3, 4], [-0.5, -1.0], [7])
    assert duplicate.tokens.numpy_arrays().keys() == {"sampler_logprobs", "routes"}

    duplicate.logprobs = []
    assert duplicate.tokens.numpy_arrays().keys() == {"routes"}
    assert reply.logprobs == [-0.5, -1.0]


def test_appending_to_an_empty_list_changes_only_that_reply() -> None:
    reply = Reply("policy", "Yes.", "stop")
    reply.token_ids.append(3)
    reply.logprobs.append(-0.5)

    assert reply.logprobs == [-0.5]
    assert reply.tokens.numpy_arrays()["sampler_logprobs"].tolist() == [-0.5]
    assert Reply("policy", "No.", "stop").logprobs == []


def test_reading_a_list_that_the_reply_lacks_gives_the_learner_no_array() -> None:
    reply = sampled_reply()

    assert reply.teacher_logprobs == []
    assert reply.tokens.numpy_arrays().keys() == {"sampler_logprobs"}
