"""A setting's traits come from its field and from the sections around it."""

import pytest

from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, traits_at


@pytest.mark.parametrize(
    ("key", "trait", "has_trait"),
    [
        ("batch.group_size", Trait.MAY_CHANGE, True),
        ("batch.prompts", Trait.MAY_CHANGE, False),
        ("loss.clip", Trait.MAY_CHANGE, True),
        ("models.judge.learner.deepspeed.any.option", Trait.MAY_CHANGE, True),
        ("models.policy.lora.rank", Trait.FIXED_IN_A_FORK, True),
        ("models.policy", Trait.MAY_CHANGE, False),
        ("prompts.judge", Trait.MAY_MOVE, True),
        ("data.train", Trait.MAY_MOVE, True),
        ("data.train.math.path", Trait.MAY_MOVE, True),
        ("data.train.math.weight", Trait.MAY_MOVE, False),
        ("data.train.math", Trait.MAY_MOVE, False),
        ("a_setting_of_a_task", Trait.MAY_CHANGE, False),
    ],
)
def test_a_trait_reaches_into_sections_and_tables_but_not_into_named_sources(key, trait, has_trait):
    assert (trait in traits_at(key.split("."), Settings)) == has_trait
