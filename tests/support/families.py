"""A config for each family of models that docs/models.md lists, and a way to run the self-test on one.

Each config is transformers' default for its family, with the fields that a published model sets beyond the default.
"""

import copy
import json
import tempfile
from pathlib import Path

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from raylrl.commands import cli
from raylrl.commands.selftest.tiny import tiny_tokenizer

LFM2_LAYERS = ["conv", "conv", "full_attention"] * 4
LFM2_WIDTHS = {"hidden_size": 2048, "conv_dim": 2048, "block_dim": 2048}
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
DEEPSEEK_FIELDS = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "max_position_embeddings": 163840,
    "rope_parameters": YARN | {"original_max_position_embeddings": 4096},
}
# Each family's `model_type` in transformers, and the fields that differ from that type's defaults.
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Mistral 3": ("mistral3", {}),
    "Mixtral": ("mixtral", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Qwen3.5 text": ("qwen3_5_text", {}),
    "Qwen3.5": ("qwen3_5", {}),
    "Qwen3.5-MoE": ("qwen3_5_moe", {}),
    "Gemma 2": ("gemma2", {}),
    "Gemma 3": ("gemma3", {"vision_config": {"image_size": 896, "patch_size": 14, "vision_use_head": False}}),
    "Gemma 4": (
        "gemma4",
        {"text_config": {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}, "vision_config": {}},
    ),
    "GLM-4-MoE": ("glm4_moe", {"head_dim": 128}),
    "DeepSeek-V3": ("deepseek_v3", DEEPSEEK_FIELDS),
    "gpt-oss": ("gpt_oss", {}),
    "Phi-3": ("phi3", {}),
    "OLMo 3": ("olmo3", {}),
    "SmolLM3": ("smollm3", {}),
    "LFM2": ("lfm2", {"layer_types": LFM2_LAYERS, "num_hidden_layers": 12, **LFM2_WIDTHS}),
    "Granite": ("granite", {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}),
    "Command R7B": ("cohere2", {}),
    "Granite 4 H": ("granitemoehybrid", {"layer_types": ["linear_attention", "full_attention"] * 16}),
}


def config_of(family):
    """Returns a new config of the family. If the family has a model that reads pictures, the config names that one."""
    model_type, fields = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    vision_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if vision_class:
        config.architectures = [vision_class.__name__]
    return config


def selftest(config, groups):
    """Runs `raylrl selftest` on a model with this config, and returns each check's result by the check's name.

    `groups` names the groups of checks to run, such as "learner,transformers".
    """
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        report_file = Path(folder, "report.json")
        cli.main(["selftest", f"models.policy.path={folder}", f"only={groups}", f"output={report_file}"])
        results = json.loads(report_file.read_text())["checks"]
    return {result["check"]: result for result in results}
