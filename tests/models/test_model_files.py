import pytest
from peft import LoraConfig, get_peft_model

from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.models.files import base_and_adapter
from raylrl.selftest.tiny import save, tiny_model


def test_an_adapter_whose_base_has_moved_says_so_and_its_advice_works(tmp_path):
    model, adapter = tiny_model(), tmp_path / "adapter"
    model.name_or_path = str(base := save(model, tmp_path / "base"))
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(adapter)
    assert base_and_adapter(ModelSettings(path=str(adapter))) == (base, adapter)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"adapter is an adapter, and its base .*base: no such model folder"):
        base_and_adapter(ModelSettings(path=str(adapter)))
    assert base_and_adapter(ModelSettings(path=str(moved), adapter=str(adapter))) == (moved, adapter)
