import pytest

from raylrl.rollout.services import Services
from tests.support.local import job_of


def slots(*words):
    return Services().of("policy", job_of(*words).settings).slots


def test_an_engine_has_as_many_slots_as_its_settings_give_it():
    assert slots() == 64
    assert slots("models.policy.engine_kwargs.max_num_seqs=7") == 7


@pytest.mark.vllm
def test_a_vllm_engine_has_as_many_slots_as_vllm_runs_at_once():
    from vllm.config.scheduler import SchedulerConfig

    assert slots("models.policy.engine=vllm") == SchedulerConfig.DEFAULT_MAX_NUM_SEQS
