"""LoRA's targets and layers must name what the model has."""

import pytest

from raylrl.commands.selftest.tiny import save
from raylrl.errors import UsageError
from raylrl.store.folder import RunFolder
from raylrl.training.preflight import check_models_can_train
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import miniature_of


def job_with(folder, word, *others):
    words = f"path={folder}", "lora.rank=4", word
    return job_of(*(f"models.policy.{word}" for word in words), *others, task=PLAIN_TASK)


@pytest.mark.parametrize(
    ("word", "cause"),
    [("lora.targets=[q_proj,v_prj]", r'targets has "v_prj".*v_proj'), ("lora.layers=3", "only 2 layers")],
)
def test_what_the_model_lacks_is_refused_unless_the_run_has_begun_with_it(llama, tmp_path, word, cause):
    job = job_with(llama, word, f"output={tmp_path}")
    with pytest.raises(UsageError, match=cause):
        check_models_can_train(job)
    RunFolder(tmp_path).write_settings(job.settings, {})
    check_models_can_train(job)


def test_the_names_of_a_mixtures_fused_experts_pass(tmp_path):
    folder = save(miniature_of("Qwen3-MoE"), tmp_path)
    check_models_can_train(job_with(folder, "lora.targets=[self_attn.q_proj,gate_proj,up_proj,down_proj]"))


def test_a_tasks_default_targets_may_suit_other_models(llama):
    job = job_with(llama, "lora.alpha=8")
    check_models_can_train(
        job.with_model_settings("policy", lora={"targets": ["q_proj", "query_key_value"], "layers": 8})
    )
