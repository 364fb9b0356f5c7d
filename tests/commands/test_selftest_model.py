"""`raylrl selftest models.policy.path=...`. `python -m benchmarks.families` runs it on many more families."""

import json
from pathlib import Path

import pytest
import trl

from raylrl.commands.selftest.tiny import save, tiny_model, tiny_tokenizer
from tests.support.families import config_of, selftest
from tests.support.models import leaky_model

pytestmark = [pytest.mark.usefixtures("process_group"), pytest.mark.slow]


def faults(found):
    return {name: check["detail"] for name, check in found.items() if check["status"] != "passed"}


@pytest.mark.parametrize(
    ("family", "features"),
    [
        ("Gemma 3", "sliding windows, a vision tower"),
        ("Qwen3.5", "recurrent layers, a vision tower"),
        ("Mixtral", "experts"),
        ("gpt-oss", "sliding windows, sinks, experts"),
        ("DeepSeek-V3", "latent attention, experts"),
    ],
)
def test_each_kind_of_model_trains_samples_and_exports_on_the_fast_path(family, features):
    found = selftest(config_of(family), "learner,transformers")
    assert not faults(found)
    assert found["architecture"]["detail"].endswith(f"with {features}")
    assert "as a tree" in found["learner"]["detail"]
    assert "one batch" in found["transformers: decoding"]["detail"]
    assert all("loads whole" in found[f"transformers: {kind}"]["detail"] for kind in ("all weights", "LoRA"))


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt-oss", "Qwen3-Next"])
def test_vllm_takes_new_experts_sinks_and_recurrent_layers(family):
    found = selftest(config_of(family), "vllm")
    assert found["vllm: all weights"]["status"] == "passed", faults(found)


def test_a_model_that_leaks_between_branches_passes_on_the_slow_path(monkeypatch):
    found = selftest(leaky_model(monkeypatch).config, "learner")
    assert not faults(found) and "one sequence at a time" in found["learner"]["detail"]


def test_a_published_template_passes_and_one_that_never_ends_a_turn_fails(raylrl, tmp_path):
    tokenizer = tiny_tokenizer()
    folder = save(tiny_model(), tmp_path / "model")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    published = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    statuses = []
    for tokenizer.chat_template in (published, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"):
        tokenizer.save_pretrained(folder)
        result = raylrl("selftest", f"models.policy.path={folder}", "only=template", f"output={tmp_path}/found.json")
        checks = json.loads((tmp_path / "found.json").read_text())["checks"]
        statuses.append((result.status, [check["check"] for check in checks if check["status"] == "failed"]))
    assert statuses == [(0, []), (1, ["end of turn"])]
