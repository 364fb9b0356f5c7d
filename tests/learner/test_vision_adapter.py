import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from raylrl.commands.selftest.tiny import save
from raylrl.config.models import ModelSettings
from raylrl.config.trained_model import Lora
from raylrl.models.export import write_export
from raylrl.models.merge import merged_model_folder
from raylrl.models.weights import load_model, set_trainable_parameters, trained_tensors, without_vision_and_audio
from tests.support.models import miniature_of

IDS = torch.arange(3, 20)[None]


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize(
    ("family", "layers", "train_routers"),
    [("Qwen3.5", None, False), ("Qwen3.5", 1, False), ("Qwen3.5-MoE", None, True), ("Gemma 3", None, False)],
)
def test_a_vision_models_adapter_takes_effect_however_it_is_loaded(tmp_path, family, layers, train_routers):
    base = save(miniature_of(family), tmp_path / "base")
    export = tmp_path / "export"
    settings = ModelSettings(path=str(base), lora=Lora(rank=2, layers=layers), train_routers=train_routers)
    model = without_vision_and_audio(load_model(base, torch.float32))
    untrained = model(IDS).logits
    set_trainable_parameters(model, settings)
    weights = {name: tensor.data.normal_(0, 0.1) for name, tensor in trained_tensors(model).items()}
    expected = model(IDS).logits
    assert (expected - untrained).abs().max() > 0.05
    write_export(weights, "policy", settings, export)

    for loaded in (
        AutoPeftModelForCausalLM.from_pretrained(export),
        AutoModelForCausalLM.from_pretrained(export),
        PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), export),
        load_model(merged_model_folder(ModelSettings(path=str(export))), torch.float32),
    ):
        torch.testing.assert_close(loaded.eval()(IDS).logits, expected, atol=1e-3, rtol=1e-3)
