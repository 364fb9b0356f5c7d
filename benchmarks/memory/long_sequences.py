"""The learner's activation memory for one long reply, on this CPU, with and without each way to save it.

    python -m benchmarks.long_sequences [TOKENS ...]

The model has Qwen3-8B's proportions at a sixteenth of its width, and 8 layers. Each case runs in a fresh process. Its
figure is how far the resident size rises in a forward and a backward pass, with every freed tensor given back.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 1}
WAYS = "plain", "tiled_mlp", "gradient_checkpointing", "gradient_checkpointing tiled_mlp"
PROMPT_TOKENS = 64


def resident_mb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(tokens, ways):
    import numpy as np

    from raylrl.commands.selftest.tiny import tiny_model
    from raylrl.learner.logprobs import FastPaths, LogProbModel
    from raylrl.learner.tiling import tile, tile_tokens
    from raylrl.records import Example

    model = tiny_model("qwen3", **SHAPE, head_dim=64, num_hidden_layers=8, max_position_embeddings=tokens)
    module = LogProbModel(model, [], FastPaths()).train()
    if "gradient_checkpointing" in ways:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "tiled_mlp" in ways:
        tile(model, module.architecture.feed_forwards, tile_tokens(tokens))
    for length in (2 * PROMPT_TOKENS, tokens):  # The first makes the gradients, and loads the kernels.
        ids, before = np.random.default_rng(0).integers(3, 300, length), resident_mb("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        module(module.pack([Example(ids, PROMPT_TOKENS)]))[0].sum().backward()
    return resident_mb("VmHWM") - before


def in_fresh_process(tokens, ways):
    command = [sys.executable, "-m", "benchmarks.long_sequences", "--here", str(tokens), *ways.split()]
    return subprocess.check_output(command, text=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}).split()[-1]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        print(round(measure(int(sys.argv[2]), sys.argv[3:])))
    else:
        print(f"| MB, for so many tokens | {' | '.join(WAYS)} |\n|{'---|' * (len(WAYS) + 1)}")
        for tokens in sys.argv[1:] or (2048, 16384, 20480):
            print(f"| {tokens} | {' | '.join(in_fresh_process(tokens, it) for it in WAYS)} |", flush=True)
