"""Whole training commands. Ray sees the cards, the plan places the roles, and the run syncs, saves and exports."""

import json
import sys
from functools import partial

import pytest

from tests.cuda.plans import default_words, planned
from tests.cuda.stand_in.machine import A100, H100, RTX_4090
from tests.support.learn2ask_tokenizer import LEARNED_TOKENS, TASK
from tests.support.local import PLAIN_TASK, REAL_DATA, read_lines, write_lines
from tests.support.messages import lines_naming
from tests.support.processes import BIN, local_cluster
from tests.support.runs import lines_of

# Each test is a dozen processes, and two at once could exhaust a small machine. One file's tests run one at a time.
pytestmark = pytest.mark.timeout(1200)
REAL_DIALOGUES = REAL_DATA / "learn2ask/mts_dialog_raw.jsonl"
STEPS = 3
EXTRACTED = json.dumps({"Answer with a JSON list": '["symptom: cough"]'})
SMALL_BATCH = "max_num_seqs: 16, max_num_batched_tokens: 2048"


def dialogues(folder):
    """Raw logs, from which the judge must first extract each row's facts. Public ones, or else synthetic."""
    if REAL_DIALOGUES.exists():
        logs = read_lines(REAL_DIALOGUES)
    else:
        rows = [row for row in read_lines(TASK / "consultations.jsonl") if row["decision_truth"] == "stop"]
        logs = [{key: row[key] for key in ("session_id", "diagn", "messages")} for row in rows]
    return write_lines(folder / "dialogues.jsonl", logs[:100])


def submit_learn2ask(machine, words):
    """By `ray job submit`, to a cluster whose autoscaler has to bring the node with the cards."""
    output = machine.folder / "run"
    words = [*words, f"data.train={dialogues(machine.folder)}", "data.eval=null", f"steps={STEPS}", f"output={output}"]
    flags = "--nodes=1", f"--cpus={machine.count + 2}", f"--gpus={machine.count}"
    variables = machine.environment | {"STAND_IN_REPLIES": EXTRACTED, "RAY_OVERRIDE_RESOURCES": "{}"}
    with local_cluster(*flags, environment=variables) as environment:
        command = BIN / "ray", "job", "submit", "--", "python", "-m", "raylrl.run"
        log = machine.run(*command, *words, environment=environment)
    print(log)
    _, steps, evaluations = lines_of(output)
    assert len(steps) == STEPS and evaluations
    assert sum(step["judge/calls"] for step in steps)
    assert not any(step["judge/failures"] for step in steps)
    for role in ("policy engines", "judge engines"):
        assert machine.ledger.total("graph_launches", role), f"The {role} did not sample with CUDA graphs."
    return output, log


def train_brevity(machine, *words):
    rows = write_lines(machine.folder / "rows.jsonl", [{"messages": f"Question {number}?"} for number in range(64)])
    output = machine.folder / "run"
    run = f"task={PLAIN_TASK}", "profile=paper", f"data.train={rows}", f"output={output}", "batch.prompts=4"
    log = machine.run(sys.executable, "-m", "raylrl.run", *run, "eval.every=0", *words)
    print(log)
    return output, log


def two_layers(models, name):
    """With a small vocabulary too, as a run that trains all weights writes 14 bytes for each in a checkpoint."""
    return models.two_layers(name, vocab_size=LEARNED_TOKENS)


@pytest.mark.parametrize("card", [RTX_4090, pytest.param(H100, marks=pytest.mark.long)], ids=str)
def test_learn2ask_under_the_gpu_profile_keeps_each_whole_model_within_its_plan(machine_with, models, card):
    machine = machine_with(card)
    words = [*default_words(machine, models.whole), "warmup.steps=1"]
    output, log = submit_learn2ask(machine, words)
    assert "profile gpu" in log
    assert (output / "final/policy/adapter_model.safetensors").exists()

    _, allowed_gb = planned(words)
    for role, gb in allowed_gb.items():
        print(f"The {role} reserved {machine.ledger.peak_gb_by_card(role)[0]:.1f} GB of {gb:.1f}.")
        assert machine.ledger.peak_gb_by_card(role)[0] <= gb
    print(f"Together they held {machine.ledger.fullest_card_gb():.1f} GB.")
    assert machine.ledger.fullest_card_gb() <= 0.9 * card.gb


def test_learn2ask_under_the_paper_profile_broadcasts_from_a_zero_2_learner(machine_with, models):
    machine = machine_with(H100, 8)
    words = [*default_words(machine, partial(two_layers, models)), "batch.prompts=16", "sync.every=1"]
    words += ["models.policy.learner={workers: 2, zero: 2}", "models.policy.replicas=1", "models.judge.replicas=1"]
    output, log = submit_learn2ask(machine, words)
    assert "profile paper" in log and lines_naming(log, "1 engine by broadcast", "NCCL")
    assert (output / "final/policy/model.safetensors").exists()

    cards = [machine.ledger.peak_gb_by_card(role) for role in ("policy learner", "policy engines", "judge engines")]
    assert [len(peaks_by_card) for peaks_by_card in cards] == [2, 1, 1]
    assert len(set().union(*cards)) == 4, "Two roles have used one card."


def test_roles_with_fractions_of_one_card_sync_all_weights_by_ipc(machine_with, models):
    machine = machine_with(H100)
    policy = f"models.policy.path={two_layers(models, '1.5B')}", f"models.policy.engine_kwargs={{{SMALL_BATCH}}}"
    _, log = train_brevity(machine, *policy, "colocate=false", f"steps={STEPS}", "checkpoint.every=0")
    assert "1 engine by IPC" in log
    assert machine.ledger.total("ipc_bytes", "policy engines")


def test_a_zero_3_learner_and_a_tensor_parallel_engine_take_turns(machine_with, models):
    machine = machine_with(A100, 2)
    words = [f"models.policy.path={two_layers(models, '1.5B')}", f"models.policy.engine_kwargs={{{SMALL_BATCH}}}"]
    words += ["models.policy.tensor_parallel=2", "models.policy.learner={workers: 2, zero: 3, sequence_parallel: 2}"]
    output, log = train_brevity(machine, *words, "colocate=true", f"steps={STEPS}", "host_memory_gb=256")
    assert "1 engine by IPC" in log
    assert len(lines_of(output)[1]) == STEPS
    assert (output / f"checkpoints/step-{STEPS:06}/checkpoint.json").exists()
    assert (output / "final/policy/model.safetensors").exists()

    for account in machine.ledger.accounts():
        assert sum(peak > 0 for peak in account.peak_bytes) == 1, f"A process of the {account.role} has two contexts."
    assert sorted(machine.ledger.peak_gb_by_card("policy engines")) == [0, 1]
    assert machine.ledger.total("copied_to_host_bytes", "policy engines"), "The engine has not slept."
