import re
import subprocess
import sys
import tomllib

import pytest

from raylrl.config.listing import list_settings
from raylrl.tasks.loading import BUILT_IN_TASKS, TaskCode
from tests.support.local import PLAIN_TASK, job_of, said, write_lines
from tests.support.processes import ROOT

QUICK = """
import sys
from raylrl.commands.cli import main
lines = ("--help", "run task=text2chart --help", "run task=tldr steps=x", "run stpes=1")
statuses = [main(line.split()) for line in lines]
sys.exit(str([statuses, sorted({"ray", "torch", "transformers", "numpy", "pyarrow"} & set(sys.modules))]))
"""
OWN = '''
from raylrl import Settings
class Own(Settings):
    limit: int
    """The most words."""
Brevity.settings_type = Own
Brevity.validate = lambda self, row: print("noise") or row
'''


def test_help_lists_the_tasks_and_version_is_the_packages(raylrl):
    assert all(re.search(rf"^  {task} +\w", raylrl("--help").out, re.MULTILINE) for task in BUILT_IN_TASKS)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert raylrl("--version").out == f"raylrl {version}\n"


@pytest.mark.parametrize("task", BUILT_IN_TASKS)
def test_every_setting_has_a_meaning_and_the_value_shown_is_the_runs_own(raylrl, task):
    settings_type = TaskCode.find(task).load().settings_type
    assert all(setting.meaning for setting in list_settings(settings_type, {"models": {"any": {}}}))
    given = [f"task={task}", "profile=gpu"]
    if task == "rlaif":
        given.append("preference=Dry.")
    shown = re.findall(r"^  (\S+=.*?)(?:  .*)?$", raylrl("run", *given, "--help").out, re.MULTILINE)
    typed_back = [word for word in shown if not word.startswith("prompts.")]
    assert len(typed_back) > 150
    assert job_of(*typed_back).settings == job_of(*given).settings


def test_a_users_setting_is_listed_and_what_their_code_prints_is_no_result(raylrl, tmp_path):
    task = tmp_path / "mine.py"
    task.write_text(PLAIN_TASK.read_text() + OWN)
    assert re.search("limit=null +The most words.", raylrl("run", f"task={task}", "-h").out)
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": said("hi")}])
    result = raylrl("rows", f"task={task}", "limit=1", f"data.train={rows}")
    assert result.out == rows.read_text() and "noise" in result.err


def test_help_and_settings_errors_load_no_large_library():
    said_last = subprocess.run([sys.executable, "-c", QUICK], capture_output=True, text=True).stderr.splitlines()[-1]
    assert said_last == "[[0, 0, 2, 2], []]"
