"""Whole runs from Python, which share one cluster."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

import raylrl
from raylrl.commands import python
from raylrl.commands.python_values import to_json_settings
from tests.support.local import read_lines, said

ROOT = Path(__file__).parents[1]


def weights_of(run):
    return Path(run.path, "final/policy/model.safetensors").read_bytes()


def policy(llama, **more):
    return {"policy": {"path": llama, "dtype": "float32", "lr": 1e-2, "sampling": {"max_tokens": 6}} | more}


def test_rows_are_the_same_from_a_list_a_data_frame_and_a_data_set():
    rows = [{"prompt": said("é"), "answer": 0.1 + 0.2, "hint": None}, {"prompt": said("b"), "answer": 2.5, "hint": "c"}]
    for given in (rows, pd.DataFrame(rows), Dataset.from_list(rows), Dataset.from_list(rows).to_pandas(), iter(rows)):
        assert read_lines(Path(to_json_settings({"data.train": given})["data"]["train"])) == rows
    assert to_json_settings({"data": {"train": [Path("a"), "b"]}}) == {"data": {"train": ["a", "b"]}}
    with pytest.raises(raylrl.UsageError, match=r"several splits \(train, test\)"):
        to_json_settings({"data": {"train": DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(rows))}})
    with pytest.raises(raylrl.UsageError, match="holds a set"):
        to_json_settings({"data": {"train": [{"prompt": {1}}]}})


@pytest.fixture
def replace_command(monkeypatch):
    """Gives a function that makes a program run in place of the command, with no cluster."""
    start_python = python._start_python
    monkeypatch.setattr(python, "_cluster_address", lambda: "unused")

    def replace_with(program):
        monkeypatch.setattr(python, "_start_python", lambda *_, **options: start_python("-c", program, **options))

    return replace_with


def test_a_command_may_write_more_to_standard_output_than_a_pipe_holds(replace_command):
    # The alarm ends a program that is blocked.
    replace_command("import signal, sys; signal.alarm(10); sys.stdin.read(); print('x' * 2**21); print('{}')")
    assert raylrl.evaluate(task="gsm8k") == {}


def test_a_command_that_ends_before_it_reads_its_settings_still_gives_its_message(replace_command):
    replace_command("raise SystemExit('raylrl: It is broken.')")
    with pytest.raises(raylrl.RunError, match="It is broken"):
        raylrl.evaluate(task="gsm8k", system_prompt="x " * 2**20)


@pytest.mark.long
@pytest.mark.slow
def test_a_mixture_is_interrupted_and_resumed_bit_for_bit(llama, tmp_path, cluster):
    def odd(completion_ids, **columns):
        return [sum(ids) % 2 for ids in completion_ids]

    def length(completions, **columns):
        return list(map(len, completions))

    large = [{"prompt": f"a {number}"} for number in range(200)]
    small = [{"prompt": f"b {number}"} for number in range(20)]
    settings = {
        "task": "prompts",
        "reward": odd,
        "system_prompt": 'Say "${x}".',
        "data": {"train": {"large": {"path": large, "weight": 1}, "small": {"path": small, "reward": [length]}}},
        "steps": 6,
        "deterministic": True,
        "retire.reward": 0.6,
        "batch": {"prompts": 4, "group_size": 3},
        "eval": {"every": 6, "samples": 2, "max_rows": 2},
        "models": policy(llama),
    }

    async def in_a_loop_and_a_thread():
        return await asyncio.to_thread(raylrl.train, **settings)

    whole = asyncio.run(in_a_loop_and_a_thread())
    assert set(Counter((sample["step"], sample["source"]) for sample in whole.samples).values()) == {6}
    first, *_, last = whole.metrics
    assert {"eval/large/pass@2", "eval/small/reward/length"} <= first.keys() & last.keys()
    assert whole.metrics[1]["source/small/reward"] == whole.metrics[1]["policy/reward/length"]

    def interrupt():
        while not (tmp_path / "samples/step-000001.jsonl").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        raylrl.train(**settings, output=tmp_path)
    assert not (tmp_path / "final").exists()
    assert list(tmp_path.glob("checkpoints/step-00000[1-5]/checkpoint.json"))
    resumed = raylrl.train(output=tmp_path)
    assert weights_of(resumed) == weights_of(whole) and resumed.samples == whole.samples

    from transformers import AutoTokenizer

    plain = AutoTokenizer.from_pretrained(tmp_path / "final/policy").apply_chat_template(said("hi"), tokenize=False)
    assert plain.startswith('<|begin|><|turn|>system\nSay "${x}".<|end|>')


@pytest.mark.slow
def test_a_reward_that_crashes_stops_before_any_weights_load_as_an_exception(llama, cluster, capsys):
    def fragile(completions, **columns):
        return [1 / len(completion) for completion in completions]

    rows = [{"prompt": f"a {n}", "answer": "dry"} for n in range(9)]
    with pytest.raises(raylrl.UsageError, match=r"(?s)empty reply.*in fragile.*ZeroDivisionError"):
        raylrl.train(task="prompts", reward=fragile, data={"train": rows}, models=policy(llama))
    assert "Loading models" not in capsys.readouterr().err


@pytest.mark.slow
def test_dpo_needs_no_reward_and_no_engine_and_forks_into_sft_whose_result_talks(llama, cluster, capsys):
    settings = {"task": "prompts", "data.train": ROOT / "examples/pairs.jsonl", "models": policy(llama, lr=3e-3)}
    run = raylrl.train(**settings, algo="dpo", steps=6, eval={"every": 6})
    first, *_, last = run.metrics
    assert first["eval/loss"] == pytest.approx(0.6931, abs=1e-4) and last["eval/loss"] < 0.3
    assert "engine" not in capsys.readouterr().err and last["eval/accuracy"] == 1
    fork = raylrl.train(start_from=f"{run}@best", algo="sft", steps=14, eval={"every": 2})
    losses = [line["eval/loss"] for line in fork.metrics if "eval/loss" in line and line["step"] >= 6]
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.3
    words = [sys.executable, "-m", "raylrl", "chat", fork, "models.policy.sampling={max_tokens: 5, temperature: 0}"]
    talk = subprocess.run(words, input="a 1\n\na 1\n", capture_output=True, text=True, check=True).stdout
    assert talk.strip() and talk == 2 * talk[: len(talk) // 2]


@pytest.mark.slow
def test_the_notebook_trains_plots_forks_and_compares_in_a_real_kernel(llama):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    notebook.cells[1].source = f"MODEL = {json.dumps(str(llama))}"
    notebook.cells.append(
        nbformat.v4.new_code_cell("from raylrl.commands import python; len(python._started_clusters)")
    )
    NotebookClient(notebook, timeout=400).execute()
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert any("image/png" in data for data in shown) and shown[-1]["text/plain"] == "1"
    assert "95% interval" in shown[-2]["text/plain"]
    assert "models.policy.lr: 2e-05 -> 6e-05" in shown[-2]["text/plain"]
