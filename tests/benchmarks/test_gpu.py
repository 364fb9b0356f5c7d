"""How `benchmarks.gpu` goes through its parts. tests/cuda runs the real ones."""

import json

import psutil

from benchmarks import gpu
from benchmarks.fixtures.random_model import filled_up
from tests.support.learn2ask_tokenizer import task_tokenizer

HANGS_WITH_A_CHILD = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(child.pid, flush=True)
child.wait()
"""


def test_each_result_is_written_at_once_and_the_parts_go_on_after_one_fails_or_hangs(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS_WITH_A_CHILD)
    monkeypatch.chdir(tmp_path)
    output = tmp_path / "results.json"

    def read_results_so_far(part):
        part.result = list(json.loads(output.read_text())["parts"])

    parts = {
        "fails": lambda part: part.python("no_such_module"),
        "hangs": lambda part: part.python("hangs"),
        "reads": read_results_so_far,
    }
    assert not gpu.run_parts(parts, output, minutes=0.2)

    fails, hangs, reads = json.loads(output.read_text())["parts"].values()
    assert fails["status"].startswith("failed") and "No module named no_such_module" in fails["output"]
    assert hangs["status"] == "stopped after 6 s"
    child = int(hangs["output"])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert (reads["status"], reads["result"]) == ("passed", ["fails", "hangs"])


def test_every_token_of_the_random_model_decodes_to_text():
    tokenizer = filled_up(task_tokenizer(), 5000)
    assert len(tokenizer) == 5000
    assert all(tokenizer.decode([token]) for token in range(5000))
    assert tokenizer.decode(tokenizer.encode("Is it dry?", add_special_tokens=False)) == "Is it dry?"


def test_a_self_test_that_checked_nothing_has_not_passed(monkeypatch):
    def without_vllm(part, *words):
        checks = [{"check": "vllm: sampling", "status": "not run", "detail": "vLLM is not installed"}]
        (part.folder / "selftest.json").write_text(json.dumps({"checks": checks}))

    monkeypatch.setattr(gpu.Part, "python", without_vllm)
    assert gpu.outcome_of(gpu.PARTS["selftest-vllm"], 10)["status"] == "does not apply: vLLM is not installed"
