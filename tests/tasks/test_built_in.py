"""Which of a task's methods count as a user's own."""

import pytest

from raylrl import Task
from raylrl.tasks.built_in import is_defined_by_user
from raylrl.tasks.gsm8k.task import Gsm8k
from raylrl.tasks.writing.task import Writing


class WithCritic(Task):
    def frozen_models(self) -> list[str]:
        return ["critic"]


class OnlyInherits(Gsm8k):
    pass


class MixinAfterBuiltIn(Gsm8k, WithCritic):
    pass


class OnSharedBase(Writing):
    """Its base is raylrl's, but is not itself a built-in task."""


@pytest.mark.parametrize(
    ("task_class", "expected"),
    [(Gsm8k, False), (OnlyInherits, False), (OnSharedBase, False), (WithCritic, True), (MixinAfterBuiltIn, True)],
)
def test_a_method_is_the_users_if_the_class_that_defines_it_is(
    task_class: type[Task], expected: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(task_class, "__abstractmethods__", frozenset(), raising=False)
    task_without_settings = object.__new__(task_class)
    assert is_defined_by_user(task_without_settings, "frozen_models") is expected
