"""Prints raylrl's estimate of a step's time, beside the times that other frameworks have published for H100s.

    python -m benchmarks.published_steps

It needs no GPU and no download. The estimate is the one that `raylrl check` shows, for the published batch, lengths
and layout of GPUs. The published figures come from these files:

    NeMo RL v0.5   github.com/NVIDIA-NeMo/RL at 4c1a0cd49: docs/about/performance-summary.md, "H100 BF16 Benchmarks",
                   and the recipes in examples/configs/recipes/llm/performance
    prime-rl       github.com/PrimeIntellect-ai/prime-rl at 559b44772: `step_time` in benchmarks/baselines
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from raylrl.console import print_results
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.step_time import StepTime, estimate_step_time, format_two_digits
from raylrl.sizing.work import AssumedLengths
from tests.sizing.shapes import one_policy, write_folders

# In this file, a setting that begins with a slash is the whole job's. Any other is under `models.policy`.
DGX_H100_NODES = ("/gpu_memory_gb=80", "/gpus_per_node=8", "/host_memory_gb=2048")
# NeMo RL's page gives no prompt length. This is about what its tokens per second imply beside the replies.
PROMPT_TOKENS = 100
NEMO_GROUP_SIZE = 32
NEMO_REPLIES_PER_UPDATE = 512
PRIME_SEQUENCE_TOKENS = 16384
LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
QWEN_4B = "Qwen/Qwen3-4B-Instruct-2507"
QWEN_32B = "Qwen/Qwen3-32B"


@dataclass(frozen=True)
class Published:
    """A job whose step another framework has timed."""

    source: str
    title: str
    seconds: float
    model: str
    """The name of the model's config in tests/sizing/shapes.py."""
    words: tuple[str, ...]
    """The settings that describe the job to raylrl."""
    lengths: AssumedLengths


def nemo_rl(
    model: str, seconds: float, *, gpus: int, is_on_policy: bool, width: int, prompts: int, context: int, reply: int
) -> Published:
    """Returns one of NeMo RL's jobs, which are GRPO with a KL term.

    On policy, sampling and learning take turns on all GPUs. One step off policy, each has half of them. `width` is the
    number of GPUs in one engine. `context` is the most tokens in a sequence, and `reply` the mean tokens in a reply.
    """
    gpus_per_side = gpus if is_on_policy else gpus // 2
    max_reply_tokens = context - PROMPT_TOKENS
    updates_per_step = prompts * NEMO_GROUP_SIZE // NEMO_REPLIES_PER_UPDATE
    words = (
        f"/gpus={gpus}",
        f"/colocate={is_on_policy}",
        f"/staleness={0 if is_on_policy else 1}",
        f"/batch={{prompts: {prompts}, group_size: {NEMO_GROUP_SIZE}, minibatches: {updates_per_step}}}",
        "/kl.coef=0.01",
        f"max_model_len={context}",
        f"sampling.max_tokens={max_reply_tokens}",
        f"learner.workers={gpus_per_side}",
        f"tensor_parallel={width}",
        f"replicas={gpus_per_side // width}",
    )
    title = f"{_short_name(model)}, {gpus} GPUs, {'on policy' if is_on_policy else 'one step off'}"
    lengths = AssumedLengths(prompt_tokens=PROMPT_TOKENS, mean_reply_share=reply / max_reply_tokens)
    return Published("NeMo RL", title, seconds, model, words, lengths)


def prime_rl(model: str, seconds: float, *, loss: str, rank: int) -> Published:
    """Returns one of prime-rl's jobs: its trainer alone, sharded and checkpointed, on two sequences for each of 8 GPUs.

    Under either loss that is one forward and one backward pass, as in a step of SFT. `rank` is LoRA's, or 0 for none.
    """
    words = (
        "/gpus=8",
        "/algo=sft",
        "/batch.prompts=16",
        f"max_model_len={PRIME_SEQUENCE_TOKENS}",
        f"lora.rank={rank}",
        "learner={workers: 8, zero: 3, gradient_checkpointing: true}",
        f"learner.micro_batch_tokens={PRIME_SEQUENCE_TOKENS}",
    )
    title = f"{_short_name(model)}, 8 GPUs, {loss} trainer, {'LoRA' if rank else 'all weights'}"
    return Published(
        "prime-rl", title, seconds, model, words, AssumedLengths(prompt_tokens=0, answer_tokens=PRIME_SEQUENCE_TOKENS)
    )


def _short_name(model: str) -> str:
    """Returns the name for the table: "Qwen3-4B" for "Qwen/Qwen3-4B-Instruct-2507", "Qwen3-30B-A3B" for "30B-A3B"."""
    if "/" not in model:
        return f"Qwen3-{model}"
    _owner, name = model.split("/")
    return name.split("-Instruct")[0]


PUBLISHED = (
    nemo_rl(LLAMA_8B, 92.8, gpus=16, is_on_policy=True, width=1, prompts=64, context=4096, reply=1019),
    nemo_rl(LLAMA_8B, 64.8, gpus=16, is_on_policy=False, width=1, prompts=64, context=4096, reply=1123),
    nemo_rl(QWEN_32B, 376, gpus=32, is_on_policy=True, width=4, prompts=64, context=4096, reply=3251),
    nemo_rl(QWEN_32B, 200, gpus=64, is_on_policy=False, width=4, prompts=64, context=4096, reply=3252),
    nemo_rl("30B-A3B", 198, gpus=32, is_on_policy=True, width=2, prompts=64, context=4096, reply=3196),
    nemo_rl("30B-A3B", 154, gpus=32, is_on_policy=False, width=2, prompts=64, context=4096, reply=3201),
    nemo_rl("235B-A22B", 203, gpus=256, is_on_policy=False, width=8, prompts=16, context=8192, reply=5707),
    prime_rl(QWEN_4B, 5.01, loss="SFT", rank=0),
    prime_rl(QWEN_4B, 4.69, loss="RL", rank=0),
    prime_rl(QWEN_4B, 5.38, loss="RL", rank=16),
    prime_rl("30B-A3B", 7.92, loss="RL", rank=16),
    prime_rl("30B-A3B", 8.17, loss="RL", rank=0),
)


def estimate(published: Published, folders: Mapping[str, Path]) -> StepTime:
    """Returns raylrl's estimate of the job's step. `folders` has a folder with each model's config, by its name."""
    job = one_policy(folders[published.model], *DGX_H100_NODES, *published.words)
    plan = plan_for(job)
    assert plan is not None
    work = replace(plan.workload, lengths=published.lengths)
    return estimate_step_time(plan.roles, plan.capacities, work, in_turns=plan.colocate)


def table(folders: Mapping[str, Path]) -> list[str]:
    """Returns the lines of the table in docs/memory.md."""
    lines = ["| Source | Job | Published, s | Estimate, s | Range, s | Ratio |", "|---|---|---|---|---|---|"]
    for published in PUBLISHED:
        step = estimate(published, folders)
        time_range = f"{format_two_digits(step.least_s)} to {format_two_digits(step.most_s)}"
        ratio = f"{step.likely_s / published.seconds:.1f}"
        cells = [
            published.source,
            published.title,
            f"{published.seconds:g}",
            format_two_digits(step.likely_s),
            time_range,
            ratio,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


if __name__ == "__main__":
    with TemporaryDirectory() as root:
        model_folders = write_folders(Path(root))
        print_results(table(model_folders))
