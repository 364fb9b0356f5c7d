"""A setting's traits come from its field and from the sections around it."""

import pytest

from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, traits_of_setting


@pytest.mark.parametrize(
    ("key", "trait", "has_trait"),
    [
        ("batch.group_size", Trait.RESUME_MAY_CHANGE, True),
        ("batch.prompts", Trait.RESUME_MAY_CHANGE, False),
        ("loss.clip", Trait.RESUME_MAY_CHANGE, True),
        ("models.judge.learner.deepspeed.any.option", Trait.RESUME_MAY_CHANGE, True),
        ("models.policy.lora.rank", Trait.FORK_CANNOT_CHANGE, True),
        ("models.policy", Trait.RESUME_MAY_CHANGE, False),
        ("prompts.judge", Trait.RESUME_CHECKS_CONTENT_ONLY, True),
        ("data.train", Trait.RESUME_CHECKS_CONTENT_ONLY, True),
        ("data.train.math.path", Trait.RESUME_CHECKS_CONTENT_ONLY, True),
        ("data.train.math.weight", Trait.RESUME_CHECKS_CONTENT_ONLY, False),
        ("data.train.math", Trait.RESUME_CHECKS_CONTENT_ONLY, False),
        ("a_setting_of_a_task", Trait.RESUME_MAY_CHANGE, False),
    ],
)
def test_a_trait_reaches_into_sections_and_tables_but_not_into_named_sources(key, trait, has_trait):
    assert (trait in traits_of_setting(key.split("."), Settings)) == has_trait
