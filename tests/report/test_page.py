import base64
import gzip
import json
import re
import time

import pytest

from raylrl.config.settings import Settings
from raylrl.filesystem import Store
from raylrl.report.metrics import policy_metrics
from raylrl.report.page import document
from raylrl.report.page.curves import describe_concerns, read_curves_by_stage
from raylrl.report.page.samples import SamplePacker
from raylrl.report.report import updating_page_and_wandb
from raylrl.store.output import Output
from tests.support.messages import lines_naming
from tests.support.page import add_step, episode_of, new_run, wordy_run

HEALTHY = {"policy/reward": 1, "policy/truncated": 0.1, "judge/calls": 40, "judge/failures": 1, "replies/total": 40}


def texts_on(page):
    chunks = re.findall(r'<template id="0-\w+-\d+">(.*?)</template>', page.read_text())
    texts = []
    for chunk in chunks:
        _header, *lines = gzip.decompress(base64.b64decode(chunk)).splitlines()
        texts += [json.loads(line)["text"] for line in lines]
    return texts


def test_a_line_that_is_cut_short_or_not_ours_is_passed_over():
    lines = b'{"warmup_step": 1, "p/loss": 2}\n[]\n{"note": 1}\n{"step": 1, "a": 0.5, "b": null}\n{"step": 2, "a'
    assert read_curves_by_stage(lines) == {
        "rl": {"a": ([1], [0.5])},
        "warmup": {"p/loss": ([1], [2])},
        "reward_model": {},
    }


@pytest.mark.parametrize(
    ("metrics", "facts"),
    [
        ({}, None),
        ({"policy/length_reward_correlation": [0.7]}, ["length", "policy", "0.70"]),
        ({"policy/truncated": [0.9] * 99 + [0] * 20}, None),
        ({"policy/truncated": [0.7] * 5 + [0.1] * 5}, None),
        ({"policy/truncated": [0.4]}, ["40%", "policy", "cut off"]),
        ({"policy/entropy_sampled": [2] + [0.1] * 20}, ["entropy", "policy", "2", "0.1"]),
        ({"judge/failures": [8]}, ["judge", "fails", "8.0"]),
        ({"replies/unscored": [10]}, ["25%", "no reward"]),
        ({"eval/reward": [1, 3, 2], "eval/reward_stderr": [0.2] * 3}, ["fallen", "2", "3", "step 1"]),
        ({"eval/reward": [1, 3, 2], "eval/reward_stderr": [0.6] * 3}, None),
    ],
)
def test_a_concern_is_raised_only_by_its_sign(metrics, facts):
    values = {key: [value] for key, value in HEALTHY.items()} | metrics
    found = list(describe_concerns({key: (list(range(len(series))), series) for key, series in values.items()}))
    if facts is None:
        assert not found
    else:
        (concern,) = found
        assert lines_naming(concern, *facts)


def test_a_lone_reply_is_no_group_with_equal_rewards():
    lone = episode_of("lone", "q", ["a"], [1])
    flat = episode_of("flat", "q", ["a", "a"], [1, 1])
    varied = episode_of("varied", "q", ["a", "a"], [0, 1])
    assert "policy/flat_groups" not in policy_metrics("policy", [lone], 1)
    assert policy_metrics("policy", [lone, flat, varied], 1)["policy/flat_groups"] == 0.5


def test_a_long_runs_samples_are_thinned_evenly_and_keep_their_ends(tmp_path):
    stores = [Store(wordy_run(tmp_path, steps=12, groups=2).path)]
    size = max(len(chunk.content) for chunk in SamplePacker(stores).chunks())
    assert [chunk.step for chunk in SamplePacker(stores, 5 * size).chunks()] == [1, 5, 9, 12]
    assert [chunk.step for chunk in SamplePacker(stores, 1).chunks()] == [1, 12]


def test_a_resumed_run_in_a_bucket_keeps_the_samples_that_only_the_bucket_has(tmp_path):
    wordy_run(tmp_path / "bucket", steps=2, groups=1)
    add_step(new_run(tmp_path / "local"), 2, [episode_of("2-0", "q", ["a"], [0])])
    chunks = SamplePacker([Store(tmp_path / "local"), Store(tmp_path / "bucket")]).chunks()
    assert [(chunk.step, chunk.replies) for chunk in chunks] == [(1, 5), (2, 1)]


def test_the_page_follows_a_run_and_its_rollback(tmp_path, monkeypatch):
    from raylrl.store.checkpoints import RunState

    monkeypatch.setattr(document, "WRITE_EVERY_S", 0.05)
    monkeypatch.setattr(document, "MAX_TIME_SHARE", 1)
    output = Output(Settings(output=str(tmp_path)), "made")
    page = tmp_path / "report.html"
    with updating_page_and_wandb(output):
        folder = new_run(tmp_path)
        add_step(folder, 1, [episode_of("1-0", "q", ["lost"], [0])])
        deadline = time.monotonic() + 30
        while not page.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert texts_on(page) == ["lost"]
        output.roll_back(RunState(stage="step"))
        add_step(folder, 1, [episode_of("1-0", "q", ["kept"], [0])])
    assert texts_on(page) == ["kept"]


def test_the_samples_that_are_shown_first_come_first_in_the_file(raylrl, tmp_path):
    folder = new_run(tmp_path)
    for step in (1, 2):
        add_step(folder, step, [episode_of(f"{step}-0", "q", [f"step {step}"], [0])])
    folder.add_samples(0, [episode_of("eval-0", "q", ["held out"], [0])], "eval")
    assert raylrl("view", tmp_path, f"output={tmp_path / 'page.html'}").status == 0
    assert texts_on(tmp_path / "page.html") == ["held out", "step 2", "step 1"]


def test_a_page_that_cannot_be_written_is_no_fault(tmp_path, capsys):
    with updating_page_and_wandb(Output(Settings(output=str(tmp_path)), "made")):
        (tmp_path / "report.html").mkdir()
        wordy_run(tmp_path, steps=1, groups=1)
    assert lines_naming(capsys.readouterr().err, "report.html", "not written")


def test_view_refuses_a_stranger_and_overwrites_no_other_kind_of_file(raylrl, tmp_path):
    wordy_run(tmp_path / "run", steps=1, groups=1)
    for words, cause in [
        ([], "Name a run"),
        ([tmp_path], "holds no run"),
        ([tmp_path / "run", "output=a.jsonl"], ".html"),
    ]:
        result = raylrl("view", *words)
        assert result.status == 2 and cause in result.err
