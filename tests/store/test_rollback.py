import pytest

from raylrl.filesystem import Store
from raylrl.store.checkpoints import RunState
from raylrl.store.rollback import cut_metrics, remove_later_files
from tests.support.local import read_lines, write_lines

TRAINED = {"time/step_s": 1}
# What a run writes, in its order.
LINES_AND_FILES = [
    ({"warmup_step": 0}, "base/step-000000.jsonl"),
    ({"warmup_step": 1}, None),
    ({"reward_model_step": 1}, None),
    ({"step": 0}, "eval/step-000000.jsonl"),
    ({"step": 1} | TRAINED, "step-000001.jsonl"),
    ({"step": 1}, "eval/step-000001.jsonl"),
    ({"step": 2} | TRAINED, "set-aside/step-000002.jsonl"),
]


@pytest.mark.parametrize(
    ("state", "kept"),
    [
        (RunState(), 0),
        (RunState(step=1), 2),
        (RunState(stage="reward_model"), 2),
        (RunState(stage="step"), 3),
        (RunState(stage="step", step=1), 5),
        (RunState(stage="step", step=1, is_evaluated=True), 6),
        (RunState(stage="step", step=2), 7),
    ],
)
def test_the_logs_go_back_to_the_checkpoint_and_lose_a_torn_line(tmp_path, state, kept):
    lines, files = zip(*LINES_AND_FILES, strict=True)
    with write_lines(tmp_path / "metrics.jsonl", lines).open("a") as stream:
        stream.write('{"step": 3, "ti')
    for name in filter(None, (*files, "my notes.txt")):
        Store(tmp_path).write(f"samples/{name}", b"{}")
    cut_metrics(tmp_path, state)
    remove_later_files(Store(tmp_path), state)
    assert read_lines(tmp_path / "metrics.jsonl") == list(lines[:kept])
    assert set(Store(tmp_path).file_sizes("samples")) == {*filter(None, files[:kept]), "my notes.txt"}
