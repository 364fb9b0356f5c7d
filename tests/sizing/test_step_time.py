from itertools import product

import pytest

from raylrl.cluster.nodes import Node
from raylrl.errors import UsageError
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.roles import sized_roles_of_run
from raylrl.sizing.speeds import identify_gpu_kind
from raylrl.sizing.traffic import learner_traffic_bytes
from tests.sizing.shapes import CONFIGS, numbers_in, on, one_policy

PROMPT_TOKENS = 500
# By a GPU's memory: its peak FLOP/s in bf16, and its memory's peak bytes a second. An A10G, an A100 and an H100.
PEAKS = {24: (70e12, 600e9), 40: (312e12, 1555e9), 80: (989e12, 3350e9)}
LONG_REPLIES = "max_model_len=20480", "sampling.max_tokens=16384", "/batch.prompts=256", "/batch.group_size=8"
TWO_AND_TWO = "learner.workers=2", "replicas=2", "/staleness=0"


@pytest.fixture
def plan_of(folders):
    def planned(model, *words, gpus=8, gb=80, colocate=False, **cluster):
        job = on(one_policy(folders[model], *words), gpus, gb, **({"host_memory_gb": 2048} | cluster))
        return plan_for(job.with_settings({"colocate": colocate}))

    return planned


@pytest.fixture
def part_s(plan_of):
    def seconds_of(part, *arguments, **options):
        return plan_of(*arguments, **options).step_time.seconds_by_part[part]

    return seconds_of


def physical_floor_s(plan, config, gb):
    """At the GPU's peaks, with no attention, head, traffic, sync or latency, and only one token's experts read."""
    learner, engines = plan.roles
    settings = learner.job_settings
    model = engines.model_settings
    flops_per_s, bytes_per_s = PEAKS[gb]
    hidden = config["hidden_size"]
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    key_heads = config["num_key_value_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    active_expert_width = config.get("moe_intermediate_size", 0) * config.get("num_experts_per_tok", 0)
    inner = active_expert_width or config["intermediate_size"]
    active = layers * hidden * (2 * (heads + key_heads) * head_dim + 3 * inner)

    longest = model.sampling.max_tokens
    sampled = settings.batch.prompts * settings.batch.group_size * longest / 4
    learned = settings.batch.prompts * PROMPT_TOKENS + sampled
    flops_per_weight = 4 if model.lora.rank else 6
    learning_s = flops_per_weight * active * learned / (learner.workers_or_replicas * flops_per_s)

    rounds = max(sampled / (engines.workers_or_replicas * model.sequences_at_once), longest / (settings.staleness + 1))
    weights_read = rounds * 2 * active / engines.tensor_parallel
    token_bytes = layers * 2 * max(key_heads // engines.tensor_parallel, 1) * head_dim * 2
    # Each token reads the cache of half of a mean reply.
    cache_read = sampled / engines.workers_or_replicas * (longest / 8) * token_bytes
    sampling_s = (weights_read + cache_read) / bytes_per_s

    can_overlap = settings.staleness and not plan.colocate and engines.gpus_per_rank == 1
    return max(learning_s, sampling_s) if can_overlap else learning_s + sampling_s


@pytest.mark.parametrize("model", ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B", "Qwen/Qwen3-32B", "30B-A3B", "235B-A22B"])
def test_not_even_the_low_end_is_below_the_physical_floor_of_its_plan(plan_of, model):
    jobs = [
        ("sampling.max_tokens=256", "lora.rank=16"),
        ("sampling.max_tokens=4096", "/staleness=0"),
        ("sampling.max_tokens=4096", "/staleness=4", "engine_kwargs.max_num_seqs=4"),
        LONG_REPLIES,
    ]
    hardware = [(1, 24), (1, 80), (8, 40), (8, 80), (64, 80)]  # GPUs, and the GB of each.
    checked = 0
    for words, (gpus, gb), colocate in product(jobs, hardware, [False, True]):
        try:
            plan = plan_of(model, *words, gpus=gpus, gb=gb, colocate=colocate)
        except UsageError:  # It does not fit.
            continue
        step = plan.step_time
        assert physical_floor_s(plan, CONFIGS[model], gb) <= step.least_s < step.likely_s < step.most_s, (
            plan.table_lines()
        )
        checked += 1
    assert checked >= 8


def test_a_large_mixtures_long_replies_take_their_decoding_rounds(plan_of):
    plan = plan_of("235B-A22B", *LONG_REPLIES, "replicas=4", "engine_kwargs.max_num_seqs=32", gpus=64)
    rounds = 256 * 8 * 4096 / (4 * 32)
    # 32 tokens that choose 8 of 128 experts each leave 13% unread, so a round reads over 50 GB on each of 8 GPUs.
    assert rounds == 65_536 and plan.step_time.least_s > rounds * 50e9 / 3350e9


def test_a_mixture_under_offloaded_zero_3_is_slower_than_a_smaller_dense_model(plan_of):
    mixture = plan_of("30B-A3B", "learner.zero=3", "learner.offload=true", colocate=True).step_time
    for words in ([], ["learner.zero=3", "learner.offload=true"]):
        dense = plan_of("Qwen/Qwen3-8B", *words, colocate=True).step_time
        assert (
            mixture.seconds_by_part["policy learner"] > dense.seconds_by_part["policy learner"]
            and mixture.likely_s > dense.likely_s
        )


def test_few_slots_or_a_small_cache_mean_more_rounds(part_s):
    def sampling_s(*words):
        return part_s("policy engines", "Qwen/Qwen3-8B", *TWO_AND_TWO, "max_model_len=2048", *words)

    ample_s = sampling_s()
    assert sampling_s("engine_kwargs.max_num_seqs=8") > 3 * ample_s
    # 400 MB hold 2,700 tokens, which are fewer than eight sequences.
    assert sampling_s("engine_kwargs={max_num_seqs: 256, kv_cache_memory_bytes: 400000000}") > 3 * ample_s


def test_more_engines_cannot_hurry_the_longest_reply(part_s):
    words = "sampling.max_tokens=4096", "/staleness=0", "learner.workers=8", "replicas=56"
    assert part_s("policy engines", "Qwen/Qwen3-8B", *words, gpus=64) > 4096 * 15e9 / 3350e9


def test_the_learner_pays_for_each_further_pass_over_the_batch(part_s):
    def learning_s(*words):
        fixed = "learner={workers: 1, gradient_checkpointing: false, micro_batch_tokens: 8192}"
        return part_s("policy learner", "1.5B", fixed, "/kl.coef=0", *words)

    plain_s = learning_s()  # A forward pass, and a backward pass that takes twice as long.
    assert learning_s("/kl.coef=0.1") == pytest.approx(plain_s * 4 / 3, rel=0.03)
    assert learning_s("/batch.minibatches=2") == pytest.approx(plain_s * 4 / 3, rel=0.03)
    assert learning_s("/batch.passes=2", "/kl.coef=0.1") == pytest.approx(plain_s * 8 / 3, rel=0.03)


def test_the_learners_traffic_is_slower_between_nodes(part_s):
    words = "learner={workers: 8, zero: 3, gradient_checkpointing: true, micro_batch_tokens: 8192}", "replicas=8"
    within_s = part_s("policy learner", "7B", *words, gpus=16, gpus_per_node=8)
    between_s = part_s("policy learner", "7B", *words, gpus=16, gpus_per_node=1)
    assert between_s > 1.5 * within_s


@pytest.mark.parametrize(
    ("words", "bytes_per_parameter"),
    [
        (["learner.zero=0"], 4),
        (["learner.zero=1"], 4 + 2),
        (["learner.zero=2"], 3 * 2 + 2),
        (["learner.zero=3"], 3 * (2 + 2 + 2)),
        (["learner.zero=3", "/kl.coef=0.1"], 3 * (2 + 2 + 2 + 2)),
        (["learner.zero=3", "learner.workers=1"], 0),
    ],
)
def test_the_traffic_of_three_micro_batches_follows_the_zero_stage(folders, words, bytes_per_parameter):
    learner = sized_roles_of_run(one_policy(folders["7B"], "learner.workers=4", "/kl.coef=0", *words))[0]
    assert learner_traffic_bytes(learner, 3) == bytes_per_parameter * 7_615_616_512


def test_a_sync_takes_longer_the_further_its_weights_go(part_s):
    def sync_s(*words, **options):
        return part_s("syncs", "1.5B", *words, **options)

    by_ipc_s = sync_s(gpus=1)
    assert by_ipc_s == sync_s(gpus=1, colocate=True)
    within_node_s = sync_s(gpus=2)
    between_nodes_s = sync_s(gpus=2, gpus_per_node=1)
    through_store_s = sync_s("gpus=0.5", "replicas=2", "learner.gpus=1", gpus=2)
    assert sync_s("lora.rank=16", gpus=2) < by_ipc_s < within_node_s < between_nodes_s < through_store_s
    assert sync_s("/sync.every=4", gpus=2) == pytest.approx(within_node_s / 4)


def test_without_staleness_a_step_is_the_sum_of_its_parts_and_with_it_they_overlap(plan_of):
    in_sequence = plan_of("1.5B", *TWO_AND_TWO).step_time
    assert in_sequence.likely_s == pytest.approx(sum(in_sequence.seconds_by_part.values()))
    overlapped = plan_of("1.5B", *TWO_AND_TWO, "/staleness=1").step_time
    assert overlapped.seconds_by_part["policy learner"] < overlapped.likely_s < in_sequence.likely_s


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_sft_and_dpo_have_no_groups_replies_or_syncs(plan_of, algo):
    plan = plan_of("7B", f"/algo={algo}")
    assert (
        plan.step_time == plan_of("7B", f"/algo={algo}", "/batch.group_size=32", "sampling.max_tokens=4096").step_time
    )
    assert list(plan.step_time.seconds_by_part) == ["policy learner"]
    assert "replies" not in "".join(plan.table_lines()) and "ahead" not in "".join(plan.table_lines())


def test_the_plan_gives_a_range_and_says_what_it_assumes_and_when_sampling_runs_ahead(plan_of):
    def lines_with(fact, *words):
        table = plan_of("1.5B", "sampling.max_tokens=400", *words).table_lines()
        return [line for line in table if fact in line]

    for words, steps_ahead in (([], 1), (["/staleness=3"], 3)):
        (line,) = lines_with("ahead", *words)
        assert numbers_in(line) == [steps_ahead] and "staleness=0" in line
    assert not lines_with("ahead", "/staleness=0")

    (assumptions,) = lines_with("H100")
    assert {PROMPT_TOKENS, 100} <= set(numbers_in(assumptions))  # A mean reply is a quarter of the limit.
    assert lines_with("A100-80G", "accelerator=A100", "learner.accelerator=A100")

    step = plan_of("1.5B", "sampling.max_tokens=400").step_time
    (timing,) = lines_with("syncs")
    for seconds in (step.least_s, step.likely_s, step.most_s):
        assert pytest.approx(seconds, rel=0.05) in numbers_in(timing)


@pytest.mark.parametrize(
    ("gpu_gb", "resource", "name"),
    [(79.6, "CPU", "H100"), (22.5, "CPU", "A10G"), (22.5, "L4", "L4"), (80, "A100", "A100-80G"), (45, "new", "L40S")],
)
def test_a_gpus_kind_is_its_nodes_accelerator_type_or_else_follows_from_its_size(gpu_gb, resource, name):
    assert identify_gpu_kind(gpu_gb, None, [Node({"GPU": 1, f"accelerator_type:{resource}": 1})]).name == name


@pytest.mark.parametrize(("model", "gpus"), [("1.5B", 8), ("Qwen/Qwen3-8B", 8), ("Qwen/Qwen3-8B", 16)])
def test_no_other_split_of_the_gpus_is_clearly_faster(plan_of, model, gpus):
    splits = [plan_of(model, f"learner.workers={workers}", gpus=gpus) for workers in range(1, gpus)]
    assert plan_of(model, gpus=gpus).step_time.likely_s <= 1.05 * min(plan.step_time.likely_s for plan in splits)
