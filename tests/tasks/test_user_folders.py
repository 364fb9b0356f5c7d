"""Each of a user's files imports what it would import if Python ran it where it lies."""

import pickle
import sys
from importlib.util import find_spec

import pytest

from raylrl import Reply, UsageError
from raylrl.data.items import Item
from raylrl.tasks.user_code import UserModule
from tests.support.local import job_of, local_worker
from tests.support.messages import naming

WAYS = {
    "at_the_top": "import utils\ndef value(): return utils.N",
    "from_it": "from utils import N\ndef value(): return N",
    "in_a_function": "def value():\n    import utils\n    return utils.N",
    "through_a_neighbour": "import middle\ndef value(): return middle.value()",
    "in_a_package": "def value():\n    import helpers.deep\n    return helpers.deep.N",
    "under_another_name": "import helpers.deep as deep\ndef value(): return deep.N",
    "by_importlib": "import importlib\ndef value(): return importlib.import_module('utils').N",
    "relatively": "from . import utils\ndef value(): return utils.N",
    "named_like_a_library": "from yaml import N\ndef value(): return N",
    "after_adding_its_folder": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
    "import utils\ndef value(): return utils.N",
}
ADDS_A_FOLDER = """
import os, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "lib"))
def value():
    import extra
    return extra.N
"""


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def project(folder, number, main):
    constants = dict.fromkeys(["utils.py", "yaml.py", "lib/extra.py"], f"N = {number}")
    middle = "def value():\n    from utils import N\n    return N"
    return write(folder, constants | {"main.py": main, "middle.py": middle, "helpers/deep.py": "from utils import N"})


def read(file):
    return UserModule.read(str(file), "reward")


@pytest.mark.parametrize("is_gone", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_two_folders_each_get_their_own_modules_on_any_node(tmp_path, monkeypatch, way, is_gone):
    monkeypatch.chdir(project(tmp_path / "unrelated", 99, ""))
    sys.path.insert(0, str(tmp_path / "unrelated"))  # As under `python -m raylrl`.
    modules = [read(project(tmp_path / f"p{number}", number, WAYS[way]) / "main.py") for number in (1, 2)]
    if is_gone:
        for number in (1, 2):
            (tmp_path / f"p{number}").rename(tmp_path / f"gone{number}")
    loaded = [module.load() for module in modules]
    assert [module.value() for module in loaded] == [1, 2]


def test_a_folder_that_a_file_adds_to_the_path_is_that_files_own(tmp_path):
    loaded = [read(project(tmp_path / f"p{number}", number, ADDS_A_FOLDER) / "main.py").load() for number in (1, 2)]
    assert [module.value() for module in reversed(loaded)] == [2, 1]


def test_files_of_one_folder_share_their_modules_and_each_other(tmp_path):
    write(tmp_path, {"first.py": "import state\nOWN = []", "second.py": "import first, state", "state.py": ""})
    first = read(tmp_path / "first.py").load()
    second = read(tmp_path / "second.py").load()
    assert second.state is first.state and second.first.OWN is first.OWN


SPAWNS = """
import multiprocessing, shapes_of_mine
from concurrent.futures import ProcessPoolExecutor
def value():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(shapes_of_mine.value).result(60)
"""


def test_a_neighbour_has_its_plain_name(tmp_path):
    write(tmp_path, {"main.py": "import only_mine", "only_mine.py": "class Scale: ..."})
    module = read(tmp_path / "main.py").load().only_mine
    assert sys.modules["only_mine"] is module
    assert find_spec("only_mine").origin == str(tmp_path / "only_mine.py")
    assert b"raylrl" not in pickle.dumps(module.Scale())


def test_a_process_that_a_file_spawns_imports_its_neighbours_even_if_two_folders_have_them(tmp_path):
    files = {"main.py": SPAWNS, "shapes_of_mine.py": WAYS["in_a_function"]}
    loaded = [read(write(project(tmp_path / f"p{number}", number, ""), files) / "main.py").load() for number in (1, 2)]
    assert [module.value() for module in loaded] == [1, 2]


@pytest.mark.parametrize("package_is_first", [False, True])
def test_a_package_that_python_can_import_anyway_is_loaded_once(tmp_path, package_is_first):
    name = f"kit_{package_is_first}"
    write(tmp_path, {"main.py": f"from {name} import STATE", f"{name}/__init__.py": "STATE = {}"})
    sys.path.append(str(tmp_path))
    modules = [read(tmp_path / "main.py"), UserModule(name)]
    if package_is_first:
        modules.reverse()
    first, second = [module.load() for module in modules]
    assert first.STATE is second.STATE


def test_an_unrelated_neighbour_does_not_hide_a_library_and_one_that_could_be_meant_is_refused(tmp_path):
    main = "import statistics\nMEAN = statistics.mean([1, 3])"
    write(tmp_path / "unrelated", {"main.py": main, "statistics.py": "raise SystemExit"})
    assert read(tmp_path / "unrelated/main.py").load().MEAN == 2
    write(tmp_path / "either", {"main.py": main, "statistics.py": "def mean(values): ..."})
    with pytest.raises(UsageError, match=naming("statistics.mean", "either/statistics.py", "library")):
        read(tmp_path / "either/main.py").load()


def test_a_library_wins_over_a_file_that_wraps_it_a_data_folder_and_a_packages_module(tmp_path):
    import yaml

    write(tmp_path, {"wraps/yaml.py": "import yaml", "data/main.py": "import yaml", "data/yaml/notes.py": ""})
    write(tmp_path, {"package/__init__.py": "", "package/main.py": "import yaml", "package/yaml.py": ""})
    for file in ("wraps/yaml.py", "data/main.py", "package/main.py"):
        assert read(tmp_path / file).load().yaml is yaml


def test_a_pickle_that_names_a_neighbour_loads_as_that_neighbours_class(tmp_path, monkeypatch):
    main = "import pickle, scales_of_mine\ndef is_own(data): return pickle.loads(data) is scales_of_mine.Scale"
    write(tmp_path, {"main.py": main, "scales_of_mine.py": "class Scale: ..."})
    try:
        assert read(tmp_path / "main.py").load().is_own(pickle.GLOBAL + b"scales_of_mine\nScale\n" + pickle.STOP)
    finally:
        sys.modules.pop("scales_of_mine", None)


def test_a_worker_does_not_search_a_current_folder_that_the_command_did_not(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "current", {"stray.py": ""}))
    sys.path[:] = [entry for entry in sys.path if entry not in ("", ".")]
    module = read(write(tmp_path / "mine", {"main.py": "import stray"}) / "main.py")
    sys.path.insert(0, str(tmp_path / "current"))  # As Ray does in each worker.
    with pytest.raises(UsageError, match="No module named 'stray'"):
        module.load()


async def test_rewards_and_a_tasks_own_function_get_their_modules_in_other_processes(tmp_path):
    task = """
from raylrl.tasks.prompts.task import Prompts

class Mine(Prompts):
    async def rollout(self, row, ctx):
        replies = await super().rollout(row, ctx)
        replies[0].metrics["called"] = await ctx.call(value)
        return replies
"""
    rewards = []
    for number, name in enumerate(["one", "two"], 1):
        main = f"{WAYS['in_a_function']}\ndef {name}(completions): return [value()]"
        rewards.append(f"{project(tmp_path / name, number, main)}/main.py:{name}")
    file = project(tmp_path / "task", 3, WAYS["through_a_neighbour"] + task + WAYS["in_a_function"]) / "main.py"
    worker = local_worker(job_of(f"reward={','.join(rewards)}", "rollout.processes=1", task=file))
    (reply,) = (await worker.score(Item("row", {"prompt": "a"}), {"policy": [Reply("policy", "b", "stop")]}))["policy"]
    assert reply.metrics == {"reward/one": 1, "reward/two": 2, "called": 3}


def test_a_misspelt_hook_is_refused_and_a_helper_of_such_a_name_is_not(tmp_path):
    task = "from raylrl import Task\nclass Mine(Task):\n    async def evalute(self, row, ctx): ...\n"
    write(tmp_path, {"unused.py": f"{task}    async def rollout(self, row, ctx): ..."})
    write(tmp_path, {"used.py": f"{task}    async def rollout(self, row, ctx): await self.evalute(row, ctx)"})
    with pytest.raises(UsageError, match=naming("Mine.evalute", "mean", "evaluate")):
        job_of(task=tmp_path / "unused.py")
    assert type(job_of(task=tmp_path / "used.py").task).__name__ == "Mine"


def test_a_sources_own_reward_does_not_take_the_weights_of_the_runs():
    sources = "data.train.a=examples/sums.jsonl", "data.train.b=examples/questions.jsonl"
    rewards = "reward=examples/rewards.py:correct", "data.train.b.reward=examples/rewards.py:brief"
    job = job_of(*sources, *rewards, "reward_weights=-5", task="prompts")
    assert [job.for_source(f"data.train.{name}").settings.reward_weights for name in "ab"] == [[-5], []]
