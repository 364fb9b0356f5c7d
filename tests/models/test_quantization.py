import json
import math

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.actors.vllm_engine import VllmEngine
from raylrl.commands.selftest.tiny import naive_logprobs, random_groups, save, tiny_model
from raylrl.errors import UsageError
from raylrl.learner.snapshot import export_model
from raylrl.models.merge import merged_model_folder
from raylrl.models.quantization import Dequantize, quantizable_weight_names, quantize
from raylrl.models.weights import load_model
from raylrl.records import Batch, Example
from raylrl.training.preflight import check_models_can_train
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.local import PLAIN_TASK, job_of
from tests.support.models import gap, miniature_of

pytestmark = pytest.mark.usefixtures("process_group")
INT4 = "models.policy.quantization=int4"
LORA = "models.policy.lora.rank=4"
PROBE = Example(np.arange(3, 20), 1)


def job_for(folder, *words):
    return job_of(f"models.policy.path={folder}", "models.policy.dtype=float32", *words, task=PLAIN_TASK)


def restored(weight):
    packed, scales = quantize(weight)
    return Dequantize(scales, torch.float32)(packed)


def stored_as(folder, tensors, **scheme):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return folder


def test_each_weight_is_within_half_a_step_of_its_groups_scale():
    weight = torch.randn(3, 64, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 2, 64)[:, None]
    weight[0, 0] = 0
    half_step = weight.unflatten(-1, (4, 32)).abs().amax(-1).repeat_interleave(32, -1) / 15
    assert ((restored(weight) - weight).abs() <= 1.07 * half_step).all()  # The scale is rounded to bf16.
    assert sum(tensor.nbytes for tensor in quantize(weight)) * 8 / weight.numel() == 4.5


@pytest.mark.parametrize(("family", "zero"), [("Qwen3", 0), ("Qwen3-MoE", 2)])
async def test_lora_over_4_bits_is_lora_over_the_rounded_model_in_the_learner_and_the_engine(tmp_path, family, zero):
    model = miniature_of(family)
    whole = save(model, tmp_path / "whole")
    unrounded, names = naive_logprobs(model, PROBE), quantizable_weight_names(model)
    for tensor in map(model.get_parameter, names):
        tensor.data = restored(tensor.data)
    words = *SHOW_GRADIENTS, LORA, f"models.policy.learner.zero={zero}"
    ours = trainer_of(whole, *words, INT4)
    plain = trainer_of(save(model, tmp_path / "rounded"), *words)
    engine = TransformersEngine("policy", job_for(whole, LORA, INT4).settings, True)
    await engine.start()
    assert gap(await engine.logprobs(PROBE.ids.tolist()), ours.sequence_logprobs(PROBE.ids)) < 1e-4
    assert gap(unrounded, ours.sequence_logprobs(PROBE.ids)) > 0.01
    assert any("experts" in name for name in names) == ("MoE" in family)
    for trainer in (ours, plain, ours, plain):
        trainer.step(Batch("rl", random_groups(), lr=1e-2))
    assert relative_error(gradients_seen(ours), gradients_seen(plain)) < 1e-4
    export_model(ours.model, "policy", ours.settings.models["policy"], tmp_path / "out")
    assert (
        gap(
            naive_logprobs(PeftModel.from_pretrained(model, tmp_path / "out"), PROBE), ours.sequence_logprobs(PROBE.ids)
        )
        < 1e-4
    )


@pytest.mark.vllm
@pytest.mark.long
async def test_vllm_holds_the_same_4_bits_as_the_learner(tmp_path):
    model = miniature_of("Qwen3").bfloat16()
    whole = save(model, tmp_path)
    ids = PROBE.ids.tolist()
    words = INT4, "models.policy.engine=vllm", "models.policy.dtype=bfloat16", "models.policy.max_model_len=256"
    engine = VllmEngine("policy", job_for(whole, *words).settings, False)
    await engine.start()
    try:
        served = torch.tensor(await engine.logprobs(ids))
    finally:
        engine.stop()
    learned = torch.tensor(trainer_of(whole, INT4, LORA).sequence_logprobs(ids))
    assert (served - learned).abs().mean() < (served - naive_logprobs(model, PROBE)).abs().mean() / 3


def test_an_fp8_checkpoint_whose_last_blocks_are_short_trains_as_a_bf16_copy(tmp_path):
    folder = save(tiny_model("qwen3", hidden_size=128, intermediate_size=192).bfloat16(), tmp_path / "fp8")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [key for key in tensors if key.endswith("_proj.weight")]:
        blocks_per_side = [math.ceil(side / 128) for side in tensors[name].shape]
        scales = 2.0 ** -torch.randint(6, 9, blocks_per_side)
        of_weights = torch.kron(scales, torch.ones(128, 128))[tuple(map(slice, tensors[name].shape))]
        tensors |= {name: (tensors[name] / of_weights).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        expected[name] = tensors[name].float() * of_weights
    stored_as(folder, tensors, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    assert_trains_from(folder, expected, tmp_path / "out")


def test_an_mxfp4_checkpoint_trains_as_a_bf16_copy(tmp_path):
    folder = save(miniature_of("gpt-oss").bfloat16(), tmp_path / "mxfp4")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1, from the OCP's specification.
    for name in [key for key in tensors if key.endswith("_proj") and "experts" in key]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(-7, -4, codes.shape[:-1])
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = (exponents + 127).byte()
        values = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2.0 ** exponents[..., None]
        expected[name] = values.flatten(2).mT
    assert_trains_from(stored_as(folder, tensors, quant_method="mxfp4"), expected, tmp_path / "out")


def assert_trains_from(folder, expected, destination):
    with pytest.raises(UsageError, match=r"models\.policy\.quantization=none.*bf16"):
        check_models_can_train(job_for(folder))
    job = job_for(folder, "models.policy.quantization=none")
    check_models_can_train(job)
    copy = load_model(merged_model_folder(job.settings.models["policy"]), torch.float32)
    assert expected
    assert all(torch.equal(copy.get_parameter(name), tensor) for name, tensor in expected.items())
    trainer = trainer_of(folder, "models.policy.quantization=none")
    trainer.step(Batch("rl", random_groups(), lr=1e-3))
    export_model(trainer.model, "policy", trainer.settings.models["policy"], destination)
    assert gap(naive_logprobs(load_model(destination, "auto"), PROBE), trainer.sequence_logprobs(PROBE.ids)) < 1e-4


@pytest.mark.parametrize("words", [[INT4], [INT4, LORA, "models.policy.learner.zero=3"]])
def test_4_bits_are_refused_without_lora_or_with_sharding(llama, words):
    with pytest.raises(UsageError, match=r"frozen.*not sharded"):
        check_models_can_train(job_for(llama, *words))


def test_a_method_that_cannot_be_undone_is_refused_with_the_way_out(tmp_path):
    folder = stored_as(save(tiny_model(), tmp_path), {}, quant_method="awq", bits=4)
    with pytest.raises(UsageError, match=r"awq.*made from"):
        check_models_can_train(job_for(folder, LORA))
