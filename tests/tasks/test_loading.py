import pytest

from raylrl.errors import UsageError
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_source
from tests.support.local import job_of

TASK = """
from raylrl import Settings, Task

class Strictness(Settings):
    limit: int = 3

class Limerick(Task):
    settings_type = Strictness

    async def rollout(self, row, ctx): ...
"""


def install(folder, package, target):
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[raylrl.tasks]\nlimerick = {target}\n")


def test_a_task_from_another_package_is_found_by_name_with_its_typed_settings(tmp_path, monkeypatch, raylrl):
    (tmp_path / "verses").mkdir()
    (tmp_path / "verses/task.py").write_text(TASK)
    (tmp_path / "verses/__init__.py").write_text("from verses.task import Limerick")
    install(tmp_path, "verses", "verses:Limerick")
    monkeypatch.syspath_prepend(tmp_path)
    job = job_of("limit=5", task="limerick")
    assert (type(job.spec.build()).__name__, job.settings.limit) == ("Limerick", 5)
    assert TASK in job.spec.code.source_code()
    assert "limerick" in raylrl("--help").out
    with pytest.raises(UsageError, match="limit is 'many'"):
        job_of("limit=many", task="limerick")
    with pytest.raises(UsageError, match=r"Did you mean limerick\?"):
        job_of(task="limeric")
    install(tmp_path, "rival", "rival:Other")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="Several packages"):
        job_of(task="limerick")


@pytest.mark.parametrize("task", ["learn2ask", "text2chart", "tldr", "arxiv", "reflection", "rlaif", "gsm8k"])
def test_a_cpu_recipe_holds_out_as_many_rows_as_it_evaluates(task):
    job = job_of(task=task)
    dataset = build_dataset(job, read_source(job, "data.train", length_check=None))
    assert len(dataset.eval) == job.settings.eval.max_rows == 48
