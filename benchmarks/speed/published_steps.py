"""The plan's estimate of a step, beside steps that other frameworks have timed on H100s.

    python -m benchmarks.published_steps

It needs no GPU and no download. Each job is planned with the published batch, lengths and layout of GPUs. The figures
come from these files:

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
from raylrl.sizing.step_time import StepTime, rounded, step_time
from raylrl.sizing.work import Lengths
from tests.sizing.shapes import one_policy, write_folders

# A DGX H100's.
NODES = "/gpu_memory_gb=80", "/gpus_per_node=8", "/host_memory_gb=2048"
# NeMo RL's page gives no prompt length. This is about what its tokens per second imply beside the replies.
PROMPT_TOKENS = 100
TRAINER_TOKENS = 16384
LLAMA_8B, QWEN_4B, QWEN_32B = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-32B"


@dataclass(frozen=True)
class Published:
    source: str
    title: str
    seconds: float
    model: str
    """Its name in tests/sizing/shapes.py."""
    words: tuple[str, ...]
    """The job's settings, as `one_policy` takes them."""
    lengths: Lengths


def nemo_rl(
    model: str, seconds: float, *, gpus: int, is_on_policy: bool, width: int, prompts: int, context: int, reply: int
) -> Published:
    """GRPO with a KL term, 32 replies to a prompt, and an update for every 512 replies.

    On policy, sampling and learning take turns on all GPUs. One step off policy, each has half of them.
    """
    own_gpus = gpus if is_on_policy else gpus // 2
    longest = context - PROMPT_TOKENS
    words = (
        f"/gpus={gpus}",
        f"/colocate={is_on_policy}",
        f"/staleness={0 if is_on_policy else 1}",
        f"/batch={{prompts: {prompts}, group_size: 32, minibatches: {prompts * 32 // 512}}}",
        "/kl.coef=0.01",
        f"max_model_len={context}",
        f"sampling.max_tokens={longest}",
        f"learner.workers={own_gpus}",
        f"tensor_parallel={width}",
        f"replicas={own_gpus // width}",
    )
    title = f"{_short(model)}, {gpus} GPUs, {'on policy' if is_on_policy else 'one step off'}"
    return Published("NeMo RL", title, seconds, model, words, Lengths(PROMPT_TOKENS, reply_share=reply / longest))


def prime_rl(model: str, seconds: float, *, loss: str, rank: int) -> Published:
    """The trainer alone, fully sharded and checkpointed, on two sequences for each of 8 GPUs.

    Under either loss that is one forward and one backward pass, as in a step of SFT.
    """
    words = (
        "/gpus=8",
        "/algo=sft",
        "/batch.prompts=16",
        f"max_model_len={TRAINER_TOKENS}",
        f"lora.rank={rank}",
        f"learner={{workers: 8, zero: 3, gradient_checkpointing: true, micro_batch_tokens: {TRAINER_TOKENS}}}",
    )
    title = f"{_short(model)}, 8 GPUs, {loss} trainer, {'LoRA' if rank else 'all weights'}"
    return Published("prime-rl", title, seconds, model, words, Lengths(prompt=0, answer=TRAINER_TOKENS))


def _short(model: str) -> str:
    return model.partition("/")[2].partition("-Instruct")[0] or f"Qwen3-{model}"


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
    plan = plan_for(one_policy(folders[published.model], *NODES, *published.words))
    assert plan is not None
    work = replace(plan.work, lengths=published.lengths)
    return step_time(plan.roles, plan.capacities, work, in_turns=plan.colocate)


def table(folders: Mapping[str, Path]) -> list[str]:
    lines = ["| Source | Job | Published, s | Estimate, s | Range, s | Ratio |", "|---|---|---|---|---|---|"]
    for published in PUBLISHED:
        step = estimate(published, folders)
        span = f"{rounded(step.least_s)} to {rounded(step.most_s)}"
        ratio = f"{step.seconds / published.seconds:.1f}"
        cells = published.source, published.title, f"{published.seconds:g}", rounded(step.seconds), span, ratio
        lines.append(f"| {' | '.join(cells)} |")
    return lines


if __name__ == "__main__":
    with TemporaryDirectory() as root:
        print_results(table(write_folders(Path(root))))
