import itertools
from collections import Counter

import pytest

from raylrl.data.items import Item
from raylrl.data.order import Mixture, shuffled_batches
from raylrl.errors import UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_sources
from tests.support.local import job_of, local_worker, read_lines, replies_of, write_lines

REWARD = "reward=examples/rewards.py:correct"


def rows_in(folder, name, count, column="prompt"):
    return write_lines(folder / f"{name}.jsonl", [{column: f"{name} {n}", "answer": "1"} for n in range(count)])


def data_of(llama, *words):
    job = job_of(f"models.policy.path={llama}", REWARD, *words, task="prompts")
    return job, build_dataset(job, *read_sources(job))


@pytest.mark.parametrize(("weights", "size"), [((1, 1), 8), ((3, 1), 8), ((0.7, 0.2, 0.1), 16), ((5, 2), 3)])
def test_every_step_holds_each_sources_share_and_a_resume_takes_the_same_rows(weights, size):
    parts = {name: [(name, n) for n in range(count)] for name, count in zip("abc", (200, 20, 7), strict=True)}
    shares = {name: weight / sum(weights) for name, weight in zip(parts, weights, strict=False)}
    mixture = Mixture({name: parts[name] for name in shares}, shares)
    batches = list(shuffled_batches(mixture, size, 60 * size, seed=1))
    for batch in batches:
        counts = Counter(name for name, _ in batch)
        for name, share in shares.items():
            assert abs(counts[name] - size * share) <= 1 + share * (len(shares) - 2)
    small = [row for batch in batches for row in batch if row[0] == "b"]
    assert sorted(small[:20]) == sorted(small[20:40]) == parts["b"]
    assert small[:20] != small[20:40]
    assert list(shuffled_batches(mixture, size, 60 * size, seed=1, skip=7 * size)) == batches[7:]


def test_a_list_of_files_is_mixed_by_size_and_an_epoch_has_each_row_once(llama, tmp_path):
    files = rows_in(tmp_path, "large", 30), rows_in(tmp_path, "small", 10)
    _, data = data_of(llama, f"data.train=[{files[0]},{files[1]}]", "eval.every=0", "epochs=1", "batch.prompts=4")
    batches = list(shuffled_batches(data.train, 4, data.rows_to_train, seed=0))
    for batch in batches:
        assert Counter(item.source for item in batch) == {"data.train.large": 3, "data.train.small": 1}
    assert len({item.id for item in itertools.chain(*batches)}) == 40


async def test_each_source_has_its_own_reward_columns_system_prompt_and_task(llama, tmp_path):
    job, data = data_of(
        llama,
        f"data.train.plain={rows_in(tmp_path, 'plain', 3)}",
        f"data.train.own={{path: {rows_in(tmp_path, 'own', 3, 'ask')}, columns: {{prompt: ask}}}}",
        "data.train.own.reward=examples/rewards.py:compute_score",
        "data.train.own.columns.ground_truth=answer",
        "data.train.own.system_prompt=Be exact: ${x} #1",
        f"data.train.words={rows_in(tmp_path, 'words', 3, 'question')}",
        "data.train.words.task=gsm8k",
        "eval.every=0",
    )
    worker, found = local_worker(job), {}
    for key, (item, *_) in data.train.items_by_source.items():
        (reply,) = (await worker.score(item, {"policy": replies_of("It is 1")}))["policy"]
        found[key.split(".")[2]] = (
            reply.reward,
            [name for name in reply.metrics if "reward/" in name],
            reply.prompt[0]["content"],
        )
    assert found["plain"] == (1, ["reward/correct"], "plain 0")
    assert found["own"] == (1, ["reward/compute_score"], "Be exact: ${x} #1")
    assert found["words"][:2] == (1, []) and "boxed" in found["words"][2]


def test_each_evaluation_set_has_its_own_limit_and_none_of_its_rows_is_trained_on(llama, tmp_path):
    train = rows_in(tmp_path, "train", 10)
    other = rows_in(tmp_path, "other", 9)
    seen = write_lines(tmp_path / "seen.jsonl", read_lines(train)[:4])
    sets = f"data.eval.seen={seen}", f"data.eval.other={other}", "data.eval.other.max_rows=2", "eval.max_rows=3"
    _, data = data_of(llama, f"data.train={train}", *sets)
    assert Counter(item.source for item in data.eval) == {"data.eval.seen": 3, "data.eval.other": 2}
    assert [item.row["prompt"] for item in data.train] == [f"train {n}" for n in range(4, 10)]


def test_a_word_changes_one_source_of_a_files_mixture_and_keeps_the_rest():
    data = job_of("config=examples/mixture.yaml", "data.train.chat.weight=5", task="prompts").settings.data
    assert [source.weight for source in data.train.values()] == [3, 5]
    assert list(data.eval) == ["large"]


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("data.train.a.wieght=2", "data.train.a.wieght.*Did you mean weight"),
        ("data.train.a.weight=0", "greater than 0"),
        ("data.train.b.weight=1", "b needs a path"),
        ("data.train.policy=x.jsonl", "has a model's name"),
        ("data.train.a.task=tldr", "same policies"),
        ("data.train.a.reward=nothing", "In data.train.a: reward is"),
        ("data.train.a.steps=2", "Unknown setting data.train.a.steps"),
    ],
)
def test_a_bad_source_is_refused_by_its_name(word, cause):
    with pytest.raises(UsageError, match=cause):
        job_of("data.train.a=x.jsonl", REWARD, word, task="prompts")


def test_an_item_of_a_mixture_is_found_by_its_place():
    items = Mixture({"a": [Item("1", {})], "b": [], "c": [Item("2", {}), Item("3", {})]}, {})
    assert [item.id for item in items] == ["1", "2", "3"]
    assert [item.id for item in items[1:]] == ["2", "3"]
