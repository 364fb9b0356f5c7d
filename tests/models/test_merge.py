"""Someone else's adapter behaves as it does under peft."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError
from raylrl.models import merge
from raylrl.models.chat import Chat

IDS = torch.arange(3, 40)[None]


def adapter_of(tmp_path, model, scale=1.0, **config):
    base, adapter = save(model, tmp_path / "base"), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, init_lora_weights=False, lora_alpha=2 * scale, **config)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(adapter)
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter)
    return ModelSettings(path=str(adapter)), theirs


def logits_of(settings):
    return AutoModelForCausalLM.from_pretrained(merge.merged_model_folder(settings), dtype=torch.float32)(IDS).logits


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_an_adapter_on_one_of_two_tied_tensors_leaves_the_other(tmp_path, targets):
    settings, theirs = adapter_of(tmp_path, tiny_model(), target_modules=targets)
    torch.testing.assert_close(logits_of(settings), theirs(IDS).logits, atol=1e-4, rtol=1e-4)


def test_the_role_that_makes_the_merged_copy_keeps_its_random_numbers(tmp_path):
    settings, _ = adapter_of(tmp_path, tiny_model(), target_modules=["q_proj"])
    before = torch.get_rng_state()
    assert merge.merged_model_folder(settings) != tmp_path / "base"
    assert torch.equal(torch.get_rng_state(), before)


def test_updates_far_below_bf16s_spacing_hold_on_average(tmp_path):
    settings, theirs = adapter_of(tmp_path, tiny_model().bfloat16(), 1e-4, target_modules="all-linear")
    merged = AutoModelForCausalLM.from_pretrained(merge.merged_model_folder(settings))
    layers = {name: layer for name, layer in theirs.get_base_model().named_modules() if hasattr(layer, "lora_A")}
    wanted = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers.values()])
    moved = torch.cat([(merged.get_submodule(name).weight - layer.weight).flatten() for name, layer in layers.items()])
    assert merged.dtype == torch.bfloat16 and (moved != 0).float().mean() < 0.2
    assert (moved @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.2)


def test_a_merge_that_differs_from_peft_is_refused_and_not_kept(tmp_path, monkeypatch):
    settings, _ = adapter_of(tmp_path, tiny_model(), target_modules=["v_proj"])
    monkeypatch.setattr(merge, "_merge_adapter", lambda adapted: adapted.unload())
    for _ in range(2):
        with pytest.raises(UsageError, match=r"peft's.*average"):
            merge.merged_model_folder(settings)


def test_a_special_token_gets_a_row_only_if_it_lacks_one(llama):
    known = len(Chat("policy", ModelSettings(path=str(llama))).tokenizer)
    fitting = ModelSettings(path=str(llama), special_tokens={"eos_token": "<|done|>"})
    assert known in Chat("policy", fitting).stop_ids
    assert merge.merged_model_folder(fitting) == llama
    with pytest.raises(UsageError, match="Did you mean pad_token"):
        Chat("policy", ModelSettings(path=str(llama), special_tokens={"pad_tokn": "a"}))


def test_the_embeddings_grow_for_a_special_token(llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama)
    known = len(Chat("policy", ModelSettings(path=str(llama))).tokenizer)
    model.resize_token_embeddings(known)
    grown = logits_of(ModelSettings(path=str(save(model, tmp_path)), special_tokens={"pad_token": "<new pad>"}))
    torch.testing.assert_close(grown[..., :known], model(IDS).logits)
    torch.testing.assert_close(grown[..., known], grown[..., :known].mean(-1))
