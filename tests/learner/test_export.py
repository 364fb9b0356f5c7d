import numpy as np
import pytest
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from raylrl.commands.selftest.tiny import TEMPLATE, naive_logprobs, random_groups, save, tiny_model
from raylrl.config.trained_model import Lora
from raylrl.errors import UsageError
from raylrl.learner.snapshot import export_model
from raylrl.models.weights import add_lora
from raylrl.records import Batch, Example
from tests.support.learner import trainer_of
from tests.support.models import gap, miniature_of

pytestmark = pytest.mark.usefixtures("process_group")
PROBE = Example(np.arange(3, 20), 1)


def train_and_export(folder, destination, *words):
    trainer = trainer_of(folder, *words)
    start = trainer.sequence_logprobs(PROBE.ids)
    trainer.step(Batch("rl", random_groups(), lr=3e-2))
    export_model(trainer.model, "policy", trainer.settings.models["policy"], destination)
    assert gap(trainer.sequence_logprobs(PROBE.ids), start) > 0.1
    return trainer.sequence_logprobs(PROBE.ids)


@pytest.mark.parametrize(("zero", "tied"), [(0, True), (2, False), (3, True)])
def test_plain_transformers_reproduces_the_logprobs(tmp_path, zero, tied):
    base = save(tiny_model(tie_word_embeddings=tied, attention_dropout=0.25), tmp_path / "base")
    expected = train_and_export(base, tmp_path / "out", f"models.policy.learner.zero={zero}")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert gap(naive_logprobs(model, PROBE), expected) < 1e-5
    assert model.config.attention_dropout == 0.25
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


@pytest.mark.parametrize("zero", [0, 3])
def test_plain_peft_reproduces_an_adapters_logprobs(llama, tmp_path, zero):
    words = "models.policy.lora.rank=4", "models.policy.lora.alpha=8", f"models.policy.learner.zero={zero}"
    expected = train_and_export(llama, tmp_path / "out", *words)
    assert gap(naive_logprobs(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), PROBE), expected) < 1e-5


def test_an_adapter_trained_over_an_adapter_starts_from_it_and_is_exported_merged(llama, tmp_path):
    first = train_and_export(llama, tmp_path / "first", "models.policy.lora.rank=4")
    for number, words in enumerate(
        [[f"models.policy.adapter={tmp_path / 'first'}"], [f"models.policy.path={tmp_path / 'first'}"]]
    ):
        assert gap(trainer_of(llama, *words).sequence_logprobs(PROBE.ids), first) < 1e-4
        out = tmp_path / str(number)
        expected = train_and_export(llama, out, "models.policy.lora.rank=8", *words)
        assert not (out / "adapter_config.json").exists()
        assert gap(naive_logprobs(AutoModelForCausalLM.from_pretrained(out), PROBE), expected) < 1e-4


def test_a_small_update_over_a_merged_bf16_base_survives_the_export(tmp_path):
    base = save(tiny_model().bfloat16(), tmp_path / "base")
    train_and_export(base, tmp_path / "first", "models.policy.lora.rank=4")
    trainer = trainer_of(tmp_path / "first", "models.policy.lora.rank=4")
    start = trainer.sequence_logprobs(PROBE.ids)
    trainer.step(Batch("rl", random_groups(), lr=1e-4))
    export_model(trainer.model, "policy", trainer.settings.models["policy"], tmp_path / "out")
    exported = naive_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), PROBE)
    assert gap(exported, trainer.sequence_logprobs(PROBE.ids)) < 0.01 * gap(start, trainer.sequence_logprobs(PROBE.ids))


def test_a_text_model_is_exported_inside_its_vision_model_with_the_tower_and_the_processor_as_they_were(tmp_path):
    base = save(miniature_of("Gemma 3"), tmp_path / "base")
    processor = '{"size": {"height": 896, "width": 896}}'
    (base / "preprocessor_config.json").write_text(processor)
    train_and_export(base, tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert (tmp_path / "out/preprocessor_config.json").read_text() == processor
    for name in before:
        has_changed = not before[name].equal(after[name])
        assert has_changed == ("language_model" in name), name


def test_lora_targets_that_the_model_lacks_are_a_usage_error():
    with pytest.raises(UsageError, match=r"lora\.targets.*q_prj"):
        add_lora(tiny_model(), Lora(rank=2, targets=["q_prj"]))
