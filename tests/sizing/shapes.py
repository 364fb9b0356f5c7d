"""Config-only folders with the shapes of published models, and jobs that use them."""

import json
from dataclasses import replace

from raylrl.config.overrides import merge
from raylrl.job import Job
from tests.support.local import PLAIN_TASK, job_of

GB = 2**30
QWEN = {"model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768, "tie_word_embeddings": False}
DIMENSIONS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
CONFIGS = {
    "1.5B": QWEN | dict(zip(DIMENSIONS, (1536, 8960, 28, 12, 2), strict=True)),
    "7B": QWEN | dict(zip(DIMENSIONS, (3584, 18944, 28, 28, 4), strict=True)),
    "32B": QWEN | dict(zip(DIMENSIONS, (5120, 27648, 64, 40, 8), strict=True)),
    "encoder": {"model_type": "distilbert"},
    "gpt2": {"model_type": "gpt2"},
}
CONFIGS["1.5B"] |= {"vocab_size": 151936, "tie_word_embeddings": True}
CONFIGS["32B-AWQ"] = CONFIGS["32B"] | {"quantization_config": {"quant_method": "awq", "bits": 4}}


def write_folders(root):
    for name, config in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    return {name: root / name for name in CONFIGS}


def one_policy(folder, *words, profile="paper"):
    """`words` are the policy's, unless they begin with a slash."""
    words = [it[1:] if it.startswith("/") else f"models.policy.{it}" for it in (f"path={folder}", *words)]
    return job_of(f"profile={profile}", *words, task=PLAIN_TASK)


def two_policies(folder, *words, profile="paper"):
    paths = (f"models.{name}.path={folder}" for name in ("agent_0", "agent_1"))
    return job_of(f"profile={profile}", "batch.prompts=64", *paths, *words, task="tldr")


def with_reward_model(folders, size, *words, profile="paper"):
    paths = {"coder": size, "describer": size, "reward": "encoder", "encoder": "encoder"}
    words = [*(f"models.{name}.path={folders[it]}" for name, it in paths.items()), *words]
    return job_of(f"profile={profile}", *words, task="text2chart")


def with_changes(job, changes):
    spec = replace(job.spec, settings=merge(job.spec.settings, changes))
    return Job(spec.build(), spec)
