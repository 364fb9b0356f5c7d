"""Times a whole step of `raylrl run` at the `cpu` defaults, beside a plain transformers loop on the same work.

Both take bf16 where the processor has instructions for it, and fp32 elsewhere. The figure is the fastest step after
the first. Prints a JSON object.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from raylrl.config.models import ModelSettings
from raylrl.models.chat import Chat
from raylrl.models.weights import compute_dtype

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "patient", "has", "a", "cough", "and", "fever", "with", "pain", "after", "work", "at", "night"]


def random_rows(count, prompt_tokens):
    """Prompts of exactly `prompt_tokens` after templating. They share only the template's opening."""
    chat, rng = Chat("policy", ModelSettings(path=MODEL)), random.Random(0)
    overhead = len(chat.encode_prompt([{"role": "user", "content": "a"}]))
    for _ in range(count):
        messages = [{"role": "user", "content": " ".join(["a", *rng.choices(WORDS, k=prompt_tokens - overhead)])}]
        assert len(chat.encode_prompt(messages)) == prompt_tokens
        yield {"messages": messages}


def raylrl_steps(work, folder):
    rows, output = folder / "rows.jsonl", folder / "run"
    rows.write_text("".join(json.dumps(it) + "\n" for it in random_rows(work.steps * work.prompts, work.prompt_tokens)))
    settings = {
        "task": HERE / "random_reward.py",
        "profile": "cpu",
        "data.train": rows,
        "output": output,
        "steps": work.steps,
        "kl.coef": 0,
        "eval.every": 0,
        "batch.prompts": work.prompts,
        "batch.group_size": work.group_size,
        "models.policy.sampling.min_tokens": work.new_tokens,
        "models.policy.sampling.max_tokens": work.new_tokens,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "raylrl", "run", *words], stdout=subprocess.DEVNULL, check=True)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert all(line["policy/tokens_trained"] == work.prompts * work.group_size * work.new_tokens for line in lines)
    return lines


def plain_seconds(work, dtype):
    shape = work.steps, work.prompts, work.group_size, work.prompt_tokens, work.new_tokens
    return json.loads(subprocess.check_output([sys.executable, HERE / "plain_loop.py", MODEL, dtype, *map(str, shape)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 3, "prompts": 4, "group-size": 5, "prompt-tokens": 400, "new-tokens": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    work = parser.parse_args()
    if work.steps < 2:
        parser.error("--steps must be at least 2, as the first is left out")
    dtype = str(compute_dtype("auto", "cpu")).removeprefix("torch.")
    with tempfile.TemporaryDirectory() as folder:
        ours = min(raylrl_steps(work, Path(folder))[1:], key=lambda line: line["time/step_s"])
    plain = min(plain_seconds(work, dtype)[1:])
    times = {f"raylrl_{part}": round(ours[f"time/{part}"], 1) for part in ("step_s", "wait_s", "learn_s", "sync_s")}
    result = {
        "dtype": dtype,
        **times,
        "plain_step_s": round(plain, 1),
        "speedup": round(plain / ours["time/step_s"], 2),
    }
    print(json.dumps(vars(work) | result))


if __name__ == "__main__":
    main()
