"""Runs `raylrl selftest models.policy.path=...` on a config of each family, and prints the table of docs/models.md.

    python -m benchmarks.families [--only learner,transformers] [FAMILY ...]

Each config is transformers' default for its family, with what a published one sets beyond that.
The checks' own rows go to standard error.
"""

import argparse
import copy
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from raylrl.commands import cli
from raylrl.commands.selftest.tiny import tiny_tokenizer

HYBRID = ["conv", "conv", "full_attention"] * 4
LFM2_WIDTHS = dict.fromkeys(("hidden_size", "conv_dim", "block_dim"), 2048)
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
DEEPSEEK = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "max_position_embeddings": 163840,
    "rope_parameters": YARN | {"original_max_position_embeddings": 4096},
}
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
    "DeepSeek-V3": ("deepseek_v3", DEEPSEEK),
    "gpt-oss": ("gpt_oss", {}),
    "Phi-3": ("phi3", {}),
    "OLMo 3": ("olmo3", {}),
    "SmolLM3": ("smollm3", {}),
    "LFM2": ("lfm2", {"layer_types": HYBRID, "num_hidden_layers": 12, **LFM2_WIDTHS}),
    "Granite": ("granite", {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}),
    "Command R7B": ("cohere2", {}),
    "Granite 4 H": ("granitemoehybrid", {"layer_types": ["linear_attention", "full_attention"] * 16}),
}


def config_of(family):
    kind, changes = FAMILIES[family]
    config = AutoConfig.for_model(kind, **copy.deepcopy(changes))
    if with_vision := MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None):
        config.architectures = [with_vision.__name__]
    return config


def selftest(config, only, *words):
    """Each check's row, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        cli.main(["selftest", f"models.policy.path={folder}", f"only={only}", f"output={folder}/found.json", *words])
        return {it["check"]: it for it in json.loads(Path(folder, "found.json").read_text())["checks"]}


def row(family, found):
    def status(check):
        return found.get(check, {}).get("status", "not run")

    shares = "yes" if "as a tree" in found.get("learner", {}).get("detail", "") else "no"
    has_failed = any(status(it) == "failed" for it in found if not it.startswith("vllm"))
    features = found["architecture"]["detail"].partition("with ")[2]
    vllm = ", ".join(dict.fromkeys(status(f"vllm: {it}") for it in ("all weights", "LoRA")))
    return f"| {family} | {features} | {'failed' if has_failed else shares} | {vllm} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(FAMILIES))
    parser.add_argument("--only", default="learner,transformers,vllm")
    asked = parser.parse_args()
    print("| Family | Has | Shares prompts | vLLM: all weights, LoRA |\n|---|---|---|---|")
    for family in asked.families:
        with redirect_stdout(sys.stderr):
            found = selftest(config_of(family), asked.only)
        print(row(family, found), flush=True)
