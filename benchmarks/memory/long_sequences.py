"""Measures the learner's activation memory for one long reply, on this CPU, with and without each way to save it.

    python -m benchmarks.long_sequences [TOKENS ...]

The model has Qwen3-8B's proportions at a sixteenth of its width, and 8 layers. Each case runs in a fresh process. Its
figure is how far the resident size rises in a forward and a backward pass, with every freed tensor given back.
"""

import argparse
import os
import subprocess
import sys

from benchmarks.memory.resident import forget_peak, peak_resident_kb, resident_kb

MODEL_FIELDS = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 8,
}
# Each column of the table names the learner's settings that are turned on for it.
COLUMNS = ("plain", "tiled_mlp", "gradient_checkpointing", "gradient_checkpointing tiled_mlp")
PROMPT_TOKENS = 64
# With this, the C library maps each block of 64 kB or more by itself, and gives it back as soon as it is freed.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def activations_mb(tokens, column):
    """Returns how far this process's resident size rises in a forward and a backward pass over so many tokens."""
    import numpy as np

    from raylrl.commands.selftest.tiny import tiny_model
    from raylrl.learner.logprobs import FastPathObstacles, LogProbModel
    from raylrl.learner.tiling import tile_feed_forwards, tile_tokens
    from raylrl.records import Example

    model = tiny_model("qwen3", **MODEL_FIELDS, max_position_embeddings=tokens)
    module = LogProbModel(model, stop_ids=[], obstacles=FastPathObstacles()).train()  # All fast paths are on.
    if "gradient_checkpointing" in column:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "tiled_mlp" in column:
        tile_feed_forwards(model, module.architecture.feed_forward_modules, tile_tokens(tokens))

    def forward_and_backward(length):
        ids = np.random.default_rng(0).integers(3, 300, length)  # Ordinary tokens of the tiny vocabulary.
        logprobs, _entropies, _values = module(module.pack_examples([Example(ids, prompt_length=PROMPT_TOKENS)]))
        logprobs.sum().backward()

    forward_and_backward(2 * PROMPT_TOKENS)  # This short pass makes the gradients, and loads the kernels.
    before_kb = resident_kb()
    forget_peak()
    forward_and_backward(tokens)
    return (peak_resident_kb() - before_kb) / 1024


def cell_from_fresh_process(tokens, column):
    """Runs `activations_mb` in a new process, and returns its result as text."""
    command = [sys.executable, "-m", "benchmarks.memory.long_sequences", str(tokens), "--here", column]
    output = subprocess.check_output(command, text=True, env=os.environ | RETURN_FREED_MEMORY)
    return output.split()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", type=int, nargs="*", metavar="TOKENS", default=[2048, 16384, 20480])
    parser.add_argument("--here", choices=COLUMNS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        (tokens,) = arguments.lengths
        print(round(activations_mb(tokens, arguments.here)))
        return

    print(f"| MB, for so many tokens | {' | '.join(COLUMNS)} |")
    print("|" + "---|" * (len(COLUMNS) + 1))
    for tokens in arguments.lengths:
        cells = [cell_from_fresh_process(tokens, column) for column in COLUMNS]
        print(f"| {tokens} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
