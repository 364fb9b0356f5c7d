"""Whole runs with more than one policy, on the shared cluster."""

import json
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from raylrl.stages.dataset import read_source
from raylrl.stages.reward_model import untrained_reward_model
from raylrl.stages.warmup import warmup_steps
from tests.support.local import job_of, read_lines, write_lines
from tests.support.models import save, tiny_model
from tests.support.runs import lines_of, samples_of, tiny

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]

SIGNALLING_GAME = '''
import asyncio

from raylrl import Task


class Signalling(Task):
    """Only the speaker sees the coin, and only the listener may call it. They must agree on a code."""

    policies = ("speaker", "listener")

    async def rollout(self, row, ctx):
        signals = await ctx.model("speaker").sample(["x" * 9, "ooo"][row["coin"]], n=ctx.group_size)
        heard = (ctx.model("listener").sample(["no no no", "1234567"][it.token_ids[0] % 2], n=4) for it in signals)
        groups = await asyncio.gather(*heard)
        for signal, calls in zip(signals, groups):
            for call in calls:
                call.reward = float(call.token_ids[0] % 2 == row["coin"])
            signal.reward = sum(call.reward for call in calls) / len(calls)
        replies = signals + [call for calls in groups for call in calls]
        for reply in replies:
            reply.info["ids"] = reply.prompt_ids + reply.token_ids
        return replies
'''


def test_two_policies_with_different_tokenizers_learn_a_game_that_neither_can_win_alone(raylrl, llama, tmp_path):
    other = save(tiny_model("qwen3", vocab_size=280, hidden_size=32), tmp_path / "other", corpus="no no ser ant 1234")
    (tmp_path / "game.py").write_text(SIGNALLING_GAME)
    rows, run = write_lines(tmp_path / "rows.jsonl", [{"coin": n % 2, "n": n} for n in range(96)]), tmp_path / "run"
    folders = {"speaker": llama, "listener": other}
    words = [it for name, folder in folders.items() for it in (*tiny(folder, name), f"models.{name}.lr=5e-3")]
    words += [f"models.{name}.sampling.max_tokens=1" for name in folders]
    words += ["data.eval_fraction=0.5", "steps=30", "eval.every=30", "batch.prompts=4", "batch.group_size=8"]
    result = raylrl("run", f"task={tmp_path / 'game.py'}", f"data.train={rows}", *words, f"output={run}")
    assert result.status == 0, result.err

    _, steps, (first, last) = lines_of(run)
    assert first["eval/reward"] < 0.65 and last["eval/reward"] > 0.9
    for name, folder in folders.items():
        samples = [it for it in samples_of(run / "samples") if it["model"] == name]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for sample in samples[:40]:
            prompt = tokenizer.apply_chat_template(sample["prompt"], add_generation_prompt=True)["input_ids"]
            assert sample["info"]["ids"][:-1] == prompt
        for line in steps:
            own = sum(bool(it["advantage"]) for it in samples if it["step"] == line["step"])
            assert line[f"{name}/tokens_trained"] == max(own, 1) and line[f"{name}/logprob_gap"] < 1e-4
    assert all(fmean(chances) < 0.65 for chances in chances_with_one_trained(run, folders))


def chances_with_one_trained(run, folders):
    def odd(folder, text):
        prompt = [{"role": "user", "content": text}]
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        return (
            AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids]))
            .logits[0, -1]
            .softmax(-1)[1::2]
            .sum()
            .item()
        )

    for trained in folders:
        speaker, listener = (run / "final" / name if name == trained else it for name, it in folders.items())
        calls = [odd(listener, text) for text in ("no no no", "1234567")]
        heads, tails = (calls[0] + odd(speaker, text) * (calls[1] - calls[0]) for text in ("x" * 9, "ooo"))
        yield 1 - heads, tails


def test_text2chart_runs_its_three_stages_and_a_later_run_can_name_their_results(raylrl, llama, tmp_path):
    run, models = tmp_path / "run", [*tiny(llama, "coder"), *tiny(llama, "describer"), f"models.reward.path={llama}"]
    words = "steps=2", "warmup.steps=2", "eval.max_rows=2", "batch.prompts=3", "reward_model.max_rows=8"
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
    assert 0 <= base["base/error_ratio"] <= 1 and {"eval/meteor", "eval/rouge_l", "eval/coder/reward"} <= last.keys()
    for name in ("coder", "describer"):
        assert first[f"{name}/kl"] == 0 != second[f"{name}/kl"] and second[f"{name}/logprob_gap"] < 1e-4
        assert second[f"{name}/kl_coef"] == pytest.approx(0.2 * (1 - 0.2 * 3 / 10_000), abs=1e-12)
    assert all(
        it["advantage"] and ("reward_model" in it["parts"]) == (it["model"] == "coder")
        for it in samples_of(run / "samples")
    )
    assert all("pd.read_csv" in it["chosen"] for it in read_lines(run / "stages/pairs.jsonl"))

    # The final coder holds the warm-up's adapter, merged, and PPO's small change on top of it.
    warmed = AutoPeftModelForCausalLM.from_pretrained(run / "stages/sft/coder").merge_and_unload()
    final = AutoModelForCausalLM.from_pretrained(run / "final/coder")
    weights = [it.model.layers[0].mlp.up_proj.weight for it in (tiny_model(), warmed, final)]
    assert 0 < (weights[2] - weights[1]).norm() < (weights[2] - weights[0]).norm()
    assert sorted(it.name for it in (run / "stages/sft").iterdir()) == ["coder", "describer"]
    assert json.loads((run / "final/describer/config.json").read_text())["model_type"] == "llama"

    named = f"models.coder.adapter={run}/stages/sft/coder", f"models.reward.path={run}/stages/reward"
    job = job_of(*models, *named, task="text2chart")
    items = read_source(job, job.settings.data.train, measure=None).items
    assert list(warmup_steps(job, items)[0]) == ["describer"] and untrained_reward_model(job) is None
    job = job_of(*models, *named, f"models.describer.path={run}/stages/sft/describer", task="text2chart")
    assert warmup_steps(job, items) == []
