"""Whole runs with more than one policy, on the shared cluster."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.rows.sources import read_source
from raylrl.training.warmup import build_warmup_batches
from tests.support.local import job_of, read_lines, said, write_lines
from tests.support.runs import lines_of, samples_of, tiny

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]

MEETING_GAME = '''
from raylrl import Task, joint_rollout


class Meeting(Task):
    """Each goes to one of four places, unseen by the other. They win if they meet."""

    policies = ("left", "right")

    async def rollout(self, row, ctx):
        async def score(action):
            action.reward = float(len({reply.token_ids[0] % 4 for reply in action.replies.values()}) == 1)

        replies = await joint_rollout(ctx, dict.fromkeys(self.policies, "is it dry?"), score, joint_mode="cross")
        for reply in replies:
            reply.info["prompt_ids"] = reply.prompt_ids
        return replies
'''


def prompt_ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(said("is it dry?"), add_generation_prompt=True)["input_ids"]


def chances_of_places(folder):
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt_ids(folder)])).logits
    return logits[0, -1].softmax(-1).view(-1, 4).sum(0)


@pytest.mark.long
def test_two_policies_with_different_tokenizers_learn_a_game_that_neither_can_win_alone(raylrl, llama, tmp_path):
    other = save(tiny_model("qwen3", vocab_size=280, hidden_size=32), tmp_path / "other", corpus="no no ser ant 1234")
    (tmp_path / "game.py").write_text(MEETING_GAME)
    rows = write_lines(tmp_path / "rows.jsonl", [{"round": n} for n in range(96)])
    run = tmp_path / "run"
    folders = {"left": llama, "right": other}
    assert prompt_ids(llama) != prompt_ids(other)
    for folder in folders.values():
        assert chances_of_places(folder).max() < 0.4  # The best that its partner could do alone.

    words = []
    for name, folder in folders.items():
        words += [*tiny(folder, name), f"models.{name}.lr=1e-2", f"models.{name}.sampling.max_tokens=1"]

    words += [
        "algo=magrpo",
        "data.eval_fraction=0.5",
        "steps=30",
        "eval.every=30",
        "batch.prompts=2",
        "batch.group_size=32",
    ]
    result = raylrl("run", f"task={tmp_path / 'game.py'}", f"data.train={rows}", *words, f"output={run}")
    assert result.status == 0, result.err

    _, steps, (first, last) = lines_of(run)
    assert first["eval/reward"] < 0.5 and last["eval/reward"] > 0.9
    assert chances_of_places(run / "final/left") @ chances_of_places(run / "final/right") > 0.9
    for name, folder in folders.items():
        samples = [sample for sample in samples_of(run / "samples") if sample["model"] == name]
        assert {tuple(sample["info"]["prompt_ids"]) for sample in samples} == {tuple(prompt_ids(folder))}
        for line in steps:
            trained_count = sum(bool(sample["advantage"]) for sample in samples if sample["step"] == line["step"])
            assert line[f"{name}/tokens_trained"] == max(trained_count, 1)
            assert line[f"{name}/logprob_gap"] < 1e-4


@pytest.mark.long
def test_text2chart_runs_its_three_stages_and_a_later_run_can_name_their_results(raylrl, llama, tmp_path):
    run = tmp_path / "run"
    models = [*tiny(llama, "coder"), *tiny(llama, "describer"), f"models.reward.path={llama}"]
    words = "steps=2", "staleness=0", "warmup.steps=2", "eval.max_rows=2", "batch.prompts=3", "reward_model.max_rows=8"
    words = *words, "kl.coef=0.2", "batch.passes=2", "models.describer.lora.rank=0", "reward_model.epochs=1"
    result = raylrl("run", "task=text2chart", *models, *words, f"output={run}")
    assert result.status == 0 and "eased" in result.err, result.err

    lines = read_lines(run / "metrics.jsonl")
    kinds = [next(iter(line.items())) for line in lines]
    assert kinds == [
        *(("warmup_step", n) for n in range(3)),
        ("reward_model_step", 1),
        *(("step", n) for n in (0, 1, 2, 2)),
    ]
    base, first, second, last = lines[0], *lines[-3:]
    assert 0 <= base["base/error_ratio"] <= 1
    assert {"eval/meteor", "eval/rouge_l", "eval/coder/reward"} <= last.keys()
    for name in ("coder", "describer"):
        assert first[f"{name}/kl"] == 0 != second[f"{name}/kl"]
        assert second[f"{name}/logprob_gap"] < 1e-4
        # A KL of 0 lowers the coefficient at the full rate, 20% in 10,000 replies. Three replies take 0.000012 off.
        assert second[f"{name}/kl_coef"] == pytest.approx(0.199988, abs=1e-12)
    for sample in samples_of(run / "samples"):
        assert sample["advantage"]
        assert ("reward_model" in sample["parts"]) == (sample["model"] == "coder")
    assert all("pd.read_csv" in pair["chosen"] for pair in read_lines(run / "stages/pairs.jsonl"))

    # The final coder holds the warm-up's adapter, merged, and PPO's small change on top of it.
    warmed = AutoPeftModelForCausalLM.from_pretrained(run / "stages/sft/coder").merge_and_unload()
    final = AutoModelForCausalLM.from_pretrained(run / "final/coder")
    weights = [model.model.layers[0].mlp.up_proj.weight for model in (tiny_model(), warmed, final)]
    assert 0 < (weights[2] - weights[1]).norm() < (weights[2] - weights[0]).norm()
    assert sorted(folder.name for folder in (run / "stages/sft").iterdir()) == ["coder", "describer"]
    assert json.loads((run / "final/describer/config.json").read_text())["model_type"] == "llama"

    named = f"models.coder.adapter={run}/stages/sft/coder", f"models.reward.path={run}/stages/reward"
    job = job_of(*models, *named, task="text2chart")
    items = read_source(job, "data.train", length_check=None).items
    assert list(build_warmup_batches(job, items)[0]) == ["describer"]
    assert job.roles.reward_model_to_train is None
    job = job_of(*models, *named, f"models.describer.path={run}/stages/sft/describer", task="text2chart")
    assert build_warmup_batches(job, items) == []
