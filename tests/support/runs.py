"""Settings for whole runs on tiny models, and readers of what those runs write."""

import json

import pyarrow
from pyarrow import parquet

from tests.support.local import read_lines


def tiny(folder, name="policy"):
    words = f"path={folder}", "dtype=float32", "sampling.max_tokens=8"
    return [f"models.{name}.{word}" for word in words]


def lines_of(run):
    lines = read_lines(run / "metrics.jsonl")
    return [[line for line in lines if key in line] for key in ("warmup_step", "time/step_s", "eval/reward")]


def events_in(timeline):
    return json.loads(timeline.read_text().rstrip(",\n") + "]")


def samples_of(folder):
    return [line for file in sorted(folder.glob("*.jsonl")) for line in read_lines(file)]


def verl_rows(file, count=12):
    """As verl's GSM8K script writes them."""
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"What is {n} + {n}?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
            "extra_info": {"split": "train", "index": n, "answer": f"#### {2 * n}", "question": f"What is {n} + {n}?"},
        }
        for n in range(count)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file
