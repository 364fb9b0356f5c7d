import pytest

from raylrl.rollout.model_pools import ModelPools
from tests.support.local import job_of


def slots(*words):
    return ModelPools(job_of(*words)).replica_recipe("policy").slots


def test_an_engine_has_as_many_slots_as_its_settings_give_it():
    assert slots() == 64
    assert slots("models.policy.engine_kwargs.max_num_seqs=7") == 7


@pytest.mark.vllm
def test_a_vllm_engine_has_as_many_slots_as_vllm_runs_at_once():
    from vllm.config.scheduler import SchedulerConfig

    assert slots("models.policy.engine=vllm") == SchedulerConfig.DEFAULT_MAX_NUM_SEQS
