import asyncio
import math
from pathlib import Path

import numpy as np
import pytest

from raylrl import SandboxFailure
from raylrl.data.items import Item
from raylrl.records import Episode, Reply
from raylrl.tasks.text2chart import evaluation
from raylrl.tasks.text2chart.rows import table_files
from raylrl.tasks.text2chart.task import SYNTHETIC_ROWS
from tests.support.local import job_of, local_worker, read_lines, real_data
from tests.support.messages import naming
from tests.support.reward_model import plain_scores, save_classifier
from tests.support.runs import tiny

ROW = {"id": 7, "description": "A bar chart of v in t.csv.", "csv-name": "t.csv", "data-table": "v\n1\n2\n"}
DRAWS = "\nplt.bar([0, 1], pd.read_csv('t.csv').v)\n```"


@pytest.fixture(scope="module")
def reward_model(llama, tmp_path_factory):
    return save_classifier(llama, tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="module")
def played(reward_model):
    """Scores given replies, with the same scorers and sandbox for every test."""
    words = (f"models.reward.path={reward_model}",)
    pools = local_worker(job_of(*words, task="text2chart")).pools

    def score(row, programs, descriptions=None, *more):
        job = job_of(*words, *more, task="text2chart", command="score")
        worker = local_worker(job)
        texts = {"coder": programs, "describer": descriptions or ["x"] * len(programs)}
        worker.pools = pools
        given = {}
        for name, model_texts in texts.items():
            given[name] = [Reply(name, text, "stop") for text in model_texts]
        return runner.run(worker.score(Item("row", job.task.validate(row)), given)).values()

    with asyncio.Runner() as runner:
        yield score


@pytest.mark.parametrize(("words", "size"), [((), 1), (("reward.execution=0.1",), 0.1)])
def test_the_coder_gets_the_raw_logit_and_a_fixed_sum_for_a_chart(played, reward_model, words, size):
    texts = [DRAWS, "\nplt.title('Empty')", "\nplt.bar(", "\nimport sys; sys.exit(0)"]
    programs, _ = played(ROW, texts, None, *words)
    logits = plain_scores(reward_model, [f"Code:\n{program.info['code']}\n" for program in programs]).tolist()
    assert [program.reward - logit for program, logit in zip(programs, logits, strict=True)] == pytest.approx(
        [size, -size, -size, -size], abs=1e-5
    )
    assert [program.metrics["error_ratio"] for program in programs] == [0, 0, 1, 0]
    assert [program.info.get("chart.png", b"")[1:4] for program in programs] == [b"PNG", b"", b"", b""]


def test_the_describer_gets_scaled_recall_and_reads_the_extracted_program(played):
    programs, (same, empty, longer) = played(ROW, [DRAWS] * 3, [ROW["description"], " ", ROW["description"] * 2])
    assert (same.reward, empty.reward) == pytest.approx((3.5, -6.5), abs=1e-4)
    # The reward lies on the line through those two points, at a recall of 0 and of 1.
    on_the_line = np.interp(longer.metrics["bertscore_recall"], [0, 1], [-6.5, 3.5])
    assert longer.reward == pytest.approx(on_the_line)
    assert longer.reward < 3.5
    assert longer.metrics["bertscore_recall"] > longer.metrics["bertscore"]
    assert same.prompt[0]["content"].endswith(programs[0].info["code"])
    assert same.prefill == "Description:"
    assert same.parent == programs[0].id and same.group == empty.group


def test_a_missing_table_leaves_the_coder_unscored_unless_nothing_is_run(played, tmp_path):
    row = ROW | {"data-table": math.nan}
    (program,), (description,) = played(row, [DRAWS])
    assert program.reward is None and "t.csv" in program.dropped and description.reward is not None
    ((program,), _) = played(row, [DRAWS], None, "profile=paper")
    assert program.reward == program.metrics["reward_model"] and "status" not in program.info

    (tmp_path / "7").mkdir()
    (tmp_path / "7/t.csv").write_text(ROW["data-table"])
    ((program,), _) = played(row, [DRAWS], None, f"table_folder={tmp_path}")
    assert program.metrics["drew"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_reaches_the_program_as_utf8_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes("café,€\r\n1,2\r\n".encode(encoding))
    row = ROW | {"data-table": None}
    assert table_files(row, str(tmp_path), "utf-8" if encoding == "utf-8" else "cp1252") == {
        "t.csv": "café,€\r\n1,2\r\n"
    }
    if encoding == "cp1252":  # Nothing in the file tells it from cp1251 or GBK.
        with pytest.raises(SandboxFailure, match=naming("t.csv", "utf-8", "table_encoding")):
            table_files(row, str(tmp_path))


def test_each_kind_of_synthetic_row_draws_its_chart(played):
    for row in {row["plot-type"]: row for row in read_lines(SYNTHETIC_ROWS)}.values():
        (conversation,) = job_of(task="text2chart").task.demonstrations(row)["coder"]
        ((program,), _) = played(row, [conversation[-1]["content"]])
        assert program.metrics["drew"], program.info


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"description": " "}, "is empty"),
        ({"csv-name": "../t.csv"}, "within the folder"),
        ({"code": 3}, "expected text"),
    ],
)
def test_a_bad_row_is_refused(change, fault):
    with pytest.raises(ValueError, match=fault):
        job_of(task="text2chart").task.validate(ROW | change)


async def test_data_type_selects_rows():
    worker = local_worker(job_of("data_type=long", task="text2chart"))
    for data_type, expected_count in [("long", 1), ("short", 0)]:
        rows, _ = await worker.prepare(Item("", ROW | {"data-type": data_type}))
        assert len(rows) == expected_count


def test_error_ratios_are_by_category_and_leave_out_what_was_not_run():
    def episode(category, *errors):
        replies = []
        for ratio in errors:
            metrics = {} if ratio is None else {"error_ratio": ratio}
            replies.append(Reply("coder", "", "stop", metrics=metrics))
        return Episode("", "", {"plot-category": category}, replies)

    episodes = [episode("3D/volumetric", 1, None), episode("Pairwise", 0, 1), episode("pairwise", 0), episode(None, 0)]
    assert job_of(task="text2chart").task.summarize(episodes) == pytest.approx(
        {"error_ratio": 0.4, "error_ratio/3d_volumetric": 1, "error_ratio/pairwise": 1 / 3}
    )


def test_similarities_match_hand_derived_values():
    found = evaluation.description_similarities("chart bar red", "a red bar chart")
    assert found == pytest.approx({"rouge_1": 6 / 7, "rouge_l": 2 / 7})
    code = Path(evaluation.__file__).read_text()
    assert evaluation.code_similarities(code, code) == pytest.approx({"meteor": 1, "codebleu": 1}, abs=1e-6)
    # Two of three tokens match, in one chunk: 2/3 * (1 - 0.5 * (1/2) ** 3).
    assert evaluation.code_similarities("x = 2", "x = 1")["meteor"] == pytest.approx(0.625)


@pytest.mark.parametrize(
    ("word", "fault"),
    [
        ("table_folder=no/such", "is no folder"),
        ("models.reward.lora.rank=4", "no adapter, LoRA"),
        ("models.encoder.url=http://127.0.0.1:9/v1", "hosts itself"),
    ],
)
def test_a_setting_that_would_spoil_the_rewards_is_refused_before_training(raylrl, llama, word, fault):
    result = raylrl("run", "task=text2chart", *tiny(llama, "coder"), *tiny(llama, "describer"), word)
    assert result.status == 2 and fault in result.err


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [("cars", "Origin", "MPG"), ("movies", "Major Genre", "IMDB Rating"), ("superstore", "Region", "Sales")],
)
def test_real_tables_are_staged_and_drawn(played, name, x, y):
    table = real_data(f"text2chart/nlv/{name}.csv")
    row = {"description": f"Mean {y} by {x}, from {table.name}.", "csv-name": table.name}
    program = f"\npd.read_csv('{table.name}').groupby('{x}')['{y}'].mean().plot.bar()"
    (inline,), _ = played(row | {"data-table": table.read_text("latin-1")}, [program])
    (from_folder,), _ = played(row, [program], None, f"table_folder={table.parent}", "table_encoding=latin-1")
    assert inline.metrics["drew"] and inline.info["chart.png"] == from_folder.info["chart.png"]
