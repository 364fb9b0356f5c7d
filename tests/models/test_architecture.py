"""What follows from a model's modules, for adapters, kernels and files."""

import pytest
import torch
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_next import modeling_qwen3_next

from raylrl.actors.vllm_engine import VllmEngine
from raylrl.commands.selftest.tiny import save
from raylrl.config.trained_model import Lora
from raylrl.errors import RunError, UsageError
from raylrl.models.weight_files import WeightFiles
from raylrl.models.weights import add_lora, load_model, without_vision_and_audio
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import gap, miniature_of


def test_default_lora_leaves_out_what_vllm_would_not_apply():
    latent = add_lora(miniature_of("DeepSeek-V3"), Lora(rank=4)).target_modules
    assert any("kv_a_proj" in name for name in latent)
    assert not any("kv_b_proj" in name for name in latent)
    model = without_vision_and_audio(miniature_of("Gemma 4", attention_k_eq_v=True))
    adapted = add_lora(model, Lora(rank=4)).target_modules
    keys = {name.removesuffix(".k_proj") for name in adapted if name.endswith(".k_proj")}
    values = {name.removesuffix(".v_proj") for name in adapted if name.endswith(".v_proj")}
    assert keys
    assert keys == values
    assert any(getattr(module, "v_proj", True) is None for module in model.modules())


@pytest.mark.parametrize(
    ("family", "word"), [("DeepSeek-V3", "lora.targets=[kv_b_proj]"), ("Qwen3-MoE", "train_routers=true")]
)
async def test_an_adapter_that_vllm_would_not_apply_is_refused(tmp_path, family, word):
    words = f"path={save(miniature_of(family), tmp_path)}", "engine=vllm", "lora.rank=4", word
    settings = job_of(*(f"models.policy.{word}" for word in words), task=PLAIN_TASK).settings
    with pytest.raises(UsageError, match=r"vLLM cannot.*adapter"):
        await VllmEngine("policy", settings, True).start()


def test_a_hybrid_runs_on_a_cpu_where_gpu_kernels_are_installed(tmp_path, monkeypatch):
    model = miniature_of("Qwen3-Next")
    folder = save(model, tmp_path / "model")
    ids = torch.arange(3, 20)[None]
    expected = model(ids).logits
    (tmp_path / "gpu_kernels.py").write_text("def scan(*args, **kwargs):\n    raise ValueError('not on a GPU')\n")
    monkeypatch.syspath_prepend(tmp_path)
    installed = use_kernel_func_from_hub_with_fallback("scan", "gpu_kernels")
    name = "torch_chunk_gated_delta_rule"
    monkeypatch.setattr(modeling_qwen3_next, name, installed(getattr(modeling_qwen3_next, name)))
    with pytest.raises(ValueError, match="not on a GPU"):
        model(ids)
    assert gap(load_model(folder, torch.float32)(ids).logits, expected) < 1e-4


def test_a_trained_tensor_that_the_model_lacks_is_not_dropped(llama):
    with pytest.raises(RunError, match=r"no tensor.*model\.other\.weight"):
        list(WeightFiles(llama).stored_tensors_updated_with([("model.other.weight", torch.ones(2))]))
