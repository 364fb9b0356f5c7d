"""A run's model, tokenizer and template are checked by their content wherever they are used again."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raylrl.commands.selftest.tiny import random_groups, save, tiny_model
from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.models import digests
from raylrl.models.files import digest_if_local_path
from raylrl.models.merge import merged_model_folder
from raylrl.records import Batch
from raylrl.rows.cache_keys import preparation_digest
from raylrl.store.fork import open_parent_checkpoint
from raylrl.store.inputs import input_digests
from tests.support.checkpoints import checkpointer_of, run_of
from tests.support.learner import trainer_of
from tests.support.local import PLAIN_TASK, job_of
from tests.support.messages import lines_naming
from tests.support.stored import edit_json

pytestmark = pytest.mark.usefixtures("process_group")
LORA = "models.policy.lora.rank=2"


def change_weights(folder):
    """In place, and with the file's time as it was, as `rsync -t` leaves it."""
    file = folder / "model.safetensors"
    status, tensors = file.stat(), load_file(file)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2
    save_file(tensors, file, metadata={"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_template(folder):
    file = folder / "chat_template.jinja"
    file.write_text("Be brief. " + file.read_text())


CHANGES = {
    "weights": change_weights,
    "config": lambda folder: edit_json(folder / "config.json", lambda config: config.update(rms_norm_eps=0.5)),
    "tokenizer": lambda folder: edit_json(folder / "tokenizer.json", lambda file: file["model"].update(merges=[])),
    "chat template": change_template,
}


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "base")


def job_on(base, output, *words):
    return job_of(f"models.policy.path={base}", f"output={output}", LORA, *words, task=PLAIN_TASK)


async def trained(base, output, *words):
    job = job_on(base, output, *words)
    run, trainer = run_of(job), trainer_of(base, LORA)
    run.folder.write_settings(job.settings, {}, job.user_settings)
    trainer.step(Batch("rl", random_groups(), 1e-2))
    run.advance_state(stage="step", step=1)
    checkpointer = checkpointer_of(run, {"policy": trainer})
    checkpointer.weights_match_state = True
    await checkpointer.save()
    return output


def fork(parent, base, *words):
    job = job_on(base, parent.with_name("fork"), *words)
    return open_parent_checkpoint(str(parent), job.settings.model_dump(mode="json"), input_digests(job, {}))


@pytest.mark.parametrize("part", CHANGES)
async def test_a_changed_model_is_refused_by_export_resume_and_fork_but_may_move(raylrl, base, tmp_path, part):
    run = await trained(base, tmp_path / "run")
    copy = shutil.copytree(base, tmp_path / "copy")
    CHANGES[part](base)
    result = raylrl("export", run)
    assert result.status == 2 and lines_naming(result.err, f"not have the {part}", "policy")
    with pytest.raises(UsageError, match=rf"not give the {part}\b"):
        run_of(job_on(base, run))
    with pytest.raises(UsageError, match=rf"not give the {part}\b"):
        fork(run, base)
    assert run_of(job_on(copy, run)).changes == [] and fork(run, copy).state.step == 1


async def test_a_fork_may_name_another_template_and_may_not_inherit_an_edited_one(base, tmp_path):
    template = shutil.copy(base / "chat_template.jinja", tmp_path)
    run = await trained(base, tmp_path / "run", f"models.policy.chat_template={template}")
    change_template(base)
    assert fork(run, base, f"models.policy.chat_template={template}")  # The model's own is not in use.
    assert fork(run, base, f"models.policy.chat_template={base}/chat_template.jinja")
    change_template(tmp_path)
    with pytest.raises(UsageError, match="the chat template"):
        fork(run, base, f"models.policy.chat_template={template}")


async def test_a_checkpoint_of_an_earlier_release_resumes_and_has_its_weights_checked(raylrl, base, tmp_path):
    run = await trained(base, tmp_path / "run")
    inputs = {"task": "brevity", "models.policy.path": digest_if_local_path(str(base))}
    edit_json(run / "checkpoints/step-000001/checkpoint.json", lambda content: content.update(inputs=inputs))
    assert run_of(job_on(base, run)).changes == [] and raylrl("export", run).status == 0
    change_weights(base)
    assert "does not have the weights" in raylrl("export", run).err


async def test_an_exported_adapter_is_used_only_over_its_base(raylrl, base, tmp_path):
    adapter = raylrl("export", await trained(base, tmp_path / "run")).out.strip()
    copy = shutil.copytree(base, tmp_path / "copy")
    exported = ModelSettings(path=adapter)
    assert digests.training_start_settings(exported) == {"path": str(base), "adapter": None}
    merged = merged_model_folder(exported)
    change_weights(base)
    with pytest.raises(UsageError, match="another base"):
        merged_model_folder(exported)
    assert merged_model_folder(ModelSettings(path=str(copy), adapter=adapter)) == merged


async def test_an_exports_start_is_checked_and_can_name_only_a_model(raylrl, base, tmp_path):
    start = shutil.copytree(base, tmp_path / "start")
    marker = {"start": {"path": str(start), "url": "http://127.0.0.1:1", "api_key_env": "HOME"}}
    marker["start_digests"] = digests.model_digests(ModelSettings(path=str(start)))
    (base / "raylrl.json").write_text(json.dumps(marker))
    assert digests.training_start_settings(ModelSettings(path=str(base))) == {"path": str(start), "adapter": None}
    edit_json(base / "raylrl.json", lambda content: content.update(start_revisions={"some/model": "a" * 40}))
    assert digests.training_start_settings(ModelSettings(path=str(base)))["revisions"] == {"some/model": "a" * 40}
    change_weights(start)
    with pytest.raises(UsageError, match="weights changed"):
        digests.training_start_settings(ModelSettings(path=str(base)))


async def test_a_checkpoint_cannot_send_its_export_out_of_the_folder(raylrl, base, tmp_path):
    run = await trained(base, tmp_path / "run")
    file = run / "checkpoints/step-000001/checkpoint.json"
    edit_json(file, lambda content: content.update(policies=["../../../base"]))
    result = raylrl("export", run)
    assert result.status == 2
    assert lines_naming(result.err, "../../../base", "name of a policy")


def test_one_changed_number_in_a_large_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "REMEMBERED_BYTES", 1000)
    model = tiny_model(vocab_size=50_000)
    settings = ModelSettings(path=str(save(model, tmp_path)))
    before = digests.model_digests(settings)
    assert digests.model_digests(settings) == before
    model.model.embed_tokens.weight.data[3, 0] += 1
    save(model, tmp_path)
    after = digests.model_digests(settings)
    assert before["sampled weights"] == after["sampled weights"]
    assert digests.changed_parts(before, after) == ["weights"]


def test_a_merged_model_is_cached_by_what_its_base_holds(base):
    model = tiny_model()
    model.resize_token_embeddings(len(job_on(base, base / "run").chat("policy").tokenizer))
    settings = ModelSettings(path=str(save(model, base)), special_tokens={"pad_token": "<new pad>"})
    name = "model.layers.0.mlp.up_proj.weight"
    before = load_file(merged_model_folder(settings) / "model.safetensors")[name]
    change_weights(base)
    assert torch.equal(load_file(merged_model_folder(settings) / "model.safetensors")[name], 2 * before)


@pytest.mark.parametrize("part", ["weights", "chat template"])
def test_prepared_rows_are_cached_by_what_their_judge_holds(base, llama, part):
    def key():
        return preparation_digest(job_of(f"models.judge.path={base}", f"models.policy.path={llama}"))

    before = key()
    assert key() == before
    CHANGES[part](base)
    assert key() != before


def test_prepared_rows_are_cached_by_what_a_file_in_the_settings_holds(llama, tmp_path):
    settings_class = "    class settings_type(__import__('raylrl').Settings):\n        glossary: str = ''\n"
    (tmp_path / "own.py").write_text(PLAIN_TASK.read_text() + settings_class)
    keys = set()
    for text in ("one", "two", "one"):
        (tmp_path / "words.txt").write_text(text)
        job = job_of(f"glossary={tmp_path}/words.txt", f"models.policy.path={llama}", task=tmp_path / "own.py")
        keys.add(preparation_digest(job))
    assert len(keys) == 2


def test_an_adapters_digest_depends_on_the_order_of_its_layers_and_not_of_its_targets(base, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save_file({"weight": torch.zeros(1)}, adapter / "adapter_model.safetensors")

    def digest_with(targets, layers):
        config = {"peft_type": "LORA", "target_modules": targets, "layer_replication": layers}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        return digests.model_digests(ModelSettings(path=str(base), adapter=str(adapter)))["adapter"]

    original = digest_with(["q_proj", "v_proj"], [[0, 1], [1, 2]])
    assert digest_with(["v_proj", "q_proj"], [[0, 1], [1, 2]]) == original
    assert digest_with(["q_proj", "v_proj"], [[1, 2], [0, 1]]) != original
