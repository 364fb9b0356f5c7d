"""Each example trains, on a tiny model."""

import pytest

from tests.support.local import PLAIN_TASK, write_lines
from tests.support.runs import lines_of, samples_of, tiny, verl_rows

EXAMPLES = PLAIN_TASK.parent
SHORT = "profile=cpu", "steps=2", "batch.prompts=2", "batch.group_size=4", "eval.max_rows=2", "checkpoint.every=0"


@pytest.fixture
def train(cluster, raylrl, tmp_path):
    def run(*words, policies=("policy",)):
        result = raylrl("run", *SHORT, f"output={tmp_path / 'run'}", *words)
        assert result.status == 0, result.err
        steps = lines_of(tmp_path / "run")[1]
        assert len(steps) == 2 and max(it[f"{name}/logprob_gap"] for it in steps for name in policies) < 1e-4
        return steps, samples_of(tmp_path / "run/samples")

    return run


def test_each_is_under_60_lines():
    assert max(len(it.read_text().splitlines()) for it in [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.yaml")]) < 60


@pytest.mark.slow
def test_verls_parquet_trains_on_its_reward_trls_and_a_rubric_with_a_custom_loss(train, llama, judge, tmp_path):
    judge.script = lambda request: '{"score": 5}'
    rewards = [f"{EXAMPLES / 'rewards.py'}:{it}" for it in ("compute_score", "brief")] + [
        "trl.rewards:think_format_reward"
    ]
    (tmp_path / "mine.py").write_text("def letters(completions): return [len(it[0]['content']) for it in completions]")
    words = [f"{it}.custom={EXAMPLES / 'custom_loss.py'}:{it}" for it in ("loss", "advantage")]
    words += [
        f"reward={','.join(rewards)},{tmp_path / 'mine.py'}:letters",
        f"models.judge.url={judge.url}",
        "staleness=0",
    ]
    steps, samples = train(
        f"config={EXAMPLES / 'rubric.yaml'}",
        f"data.train={verl_rows(tmp_path / 'train.parquet')}",
        *tiny(llama),
        *words,
    )
    assert all(it["policy/grad_norm"] > 0 and it["policy/reward/rubric"] == 0.5 for it in steps)
    for sample in samples:
        parts = [it for name, it in sample["parts"].items() if name.startswith("reward/")]
        assert len(parts) == 5 and sample["reward"] == pytest.approx(sum(parts))


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", ["calculator.py", "agent.py", pytest.param("library_agent.py", marks=pytest.mark.long)]
)
def test_trajectories_train_on_all_their_turns(train, caller, tmp_path, example):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n} plus 3?", "answer": "3"} for n in range(9)])
    # A random model never gets a sum right, so the length penalty gives the calculator its signal.
    words = ["warmup.steps=1", "warmup.rows=2", "overlong.share=1"] * (example == "calculator.py")
    steps, samples = train(f"task={EXAMPLES / example}", f"data.train={rows}", *tiny(caller), *words)
    assert any(it["earlier"] for it in samples) and all(it["ending"] for it in samples) and len(samples) == 16
    assert sum(it["policy/grad_norm"] for it in steps) > 0
    for step in steps:
        with_signal = [it["tokens"] for it in samples if it["step"] == step["step"] and it["advantage"]]
        assert not with_signal or step["policy/tokens_trained"] == sum(with_signal)


@pytest.mark.slow
def test_two_policies_cooperate(train, llama):
    words = f"data.train={EXAMPLES / 'questions.jsonl'}", *tiny(llama, "first"), *tiny(llama, "second")
    _, samples = train(f"task={EXAMPLES / 'rhyme.py'}", *words, policies=("first", "second"))
    assert {it["model"] for it in samples if it["credit"] is not None} == {"first", "second"}
