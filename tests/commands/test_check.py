import json
import re
import shutil
import socket

import pytest
import yaml

from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.commands.selftest.tiny import save, tiny_model
from tests.sizing.shapes import HARDWARE, QWEN3_POLICIES, TASKS, own_models, write_folders
from tests.support.judge import Answer, longer_wins, verdict
from tests.support.local import PLAIN_TASK, job_of, said, write_lines
from tests.support.messages import lines_naming
from tests.support.models import miniature_of
from tests.support.reflection import play_every_part
from tests.support.runs import tiny

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def check(raylrl, llama):
    return lambda *words, task="learn2ask": raylrl("check", f"task={task}", *tiny(llama), *words)


def faults(result):
    return dict(re.findall(r"^FAULT (\w+): (.*)", result.out, re.MULTILINE))


@pytest.mark.parametrize(
    ("task", "script", "calls"),
    [("learn2ask", lambda request: verdict(), 1), ("reflection", play_every_part, 1), ("rlaif", longer_wins, 2)],
)
def test_a_sound_job_passes_with_one_verdict_in_the_tasks_own_form_and_leaves_nothing(
    check, judge, tmp_path, task, script, calls
):
    judge.script, judge.has_n = script, True
    result = check(f"models.judge.url={judge.url}", f"output={tmp_path / 'run'}", task=task)
    assert result.status == 0
    assert "was parsed" in result.out
    assert "policy learner, about" in result.out
    assert len(judge.requests) == calls and not list(tmp_path.iterdir())


def test_room_that_is_yet_to_come_is_neither_promised_nor_waited_for(check):
    result = check("rollout.labels.kind=later", "cluster.wait_for_nodes=true")
    assert result.status == 0
    assert "-     placement" in result.out
    assert "there is room" not in result.out


def test_every_fault_is_listed_at_once(check, tmp_path):
    rows = write_lines(tmp_path / "rows", [{"messages": "a"}, {"messages": said("long " * 5000), "cid": 1}])
    result = check(f"data.train={rows}", f"output={tmp_path}", "models.policy.learner.cpus=3")
    found = faults(result)
    assert result.status == 2 and found.keys() == {"rows", "storage", "placement"}
    assert lines_naming(found["rows"], "line 2: ", "prompt", "too long")
    assert "already exists" in found["storage"]
    assert lines_naming(found["placement"], "policy learner (1 x 3 CPU)", "room for 0")
    assert "too long" in result.err


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Answer("Looks fine."), "no format_score"),
        (Answer("bad key", 401), "api_key_env"),
        (Answer("no", 402), "no quota"),
    ],
)
def test_a_judge_that_gives_no_verdict_is_a_fault(check, judge, answer, message):
    judge.script = lambda request: answer
    result = check(f"models.judge.url={judge.url}")
    assert result.status == 1 and message in faults(result)["judge"]


def test_an_unreachable_judge_and_a_missing_key_are_faults(check):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        words = f"models.judge.url=http://127.0.0.1:{unused.getsockname()[1]}/v1", "models.judge.retries=0"
        assert "Cannot reach" in faults(check(*words))["judge"]
    assert faults(check(*words, "models.judge.api_key_env=ABSENT")).keys() == {"credentials"}


def test_a_missing_model_and_a_sandbox_that_cannot_run_programs_are_faults(check, tmp_path):
    assert "no such model folder" in faults(check(f"models.judge.path={tmp_path}/absent"))["models"]
    (tmp_path / "mine.py").write_text(PLAIN_TASK.read_text() + "    uses_sandbox = True\n")
    rows = write_lines(tmp_path / "rows", [{"messages": "a"}])
    result = check(f"data.train={rows}", "sandbox.memory_mb=1", task=tmp_path / "mine.py")
    assert "trial chart" in faults(result)["sandbox"]


@pytest.fixture
def large(tmp_path):
    """Qwen2.5-7B's shape, over the tiny model's files."""
    folder = save(tiny_model("qwen2"), tmp_path / "large")
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    shape |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 152064, "layer_types": None}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | shape))
    rows = write_lines(tmp_path / "rows", [{"messages": "a"}])
    return "task=examples/brevity.py", f"models.policy.path={folder}", f"data.train={rows}"


def test_a_role_too_large_for_its_gpu_is_a_fault(raylrl, large):
    found = faults(
        raylrl("check", *large, "profile=paper", "models.policy.learner={zero: 0, offload: false}", "gpu_memory_gb=80")
    )
    assert "policy learner" in found["plan"]
    assert "models.policy.learner.zero" in found["plan"]


def test_a_plan_is_a_runnable_file_and_replaces_no_other(raylrl, large, tmp_path):
    file = tmp_path / "plan.yaml"
    result = raylrl("check", *large, "gpus=64", "gpu_memory_gb=80", "seed=7", f"plan={file}")
    assert result.status == 0 and str(file) in result.out
    job = load_job([f"config={file}"], lambda: 0)
    assert (job.settings.profile, job.settings.seed, total_gpus(training_run_resources(job))) == ("paper", 7, 64)
    assert not faults(raylrl("check", f"config={file}", "gpu_memory_gb=80")).keys() - {"placement"}
    replanned = raylrl("check", *large, "gpus=16", "gpu_memory_gb=80", f"plan={file}")
    assert "other settings" in faults(replanned)["plan"]
    assert yaml.safe_load(file.read_text())["seed"] == 7


def test_a_runs_hours_and_gpu_hours_are_the_range_of_its_steps(raylrl, large, tmp_path):
    out = raylrl("check", *large, "gpus=8", "gpu_memory_gb=80", "steps=3600", f"plan={tmp_path}/plan.yaml").out
    step = re.search(r"step takes (\S+) to (\S+) s\b", out)
    run = re.search(r"3600 steps.* (\S+) to (\S+) hours.* (\S+) to (\S+) GPU-hours", out)
    least_s, most_s = map(float, step.groups())
    assert list(map(float, run.groups())) == pytest.approx([least_s, most_s, 8 * least_s, 8 * most_s], rel=0.1)


def outcome(text):
    """The plan's table, or else the refusal."""
    table = re.search(r"Plan, by estimate.*\n(  .*\n)+", text)
    return table[0] if table else re.search(r"raylrl: (?:plan: )?(.*)", text)[1]


def agreed(raylrl, tmp_path, words, gpus, gpu_memory_gb):
    """Neither command gets as far as weights, as these GPUs are only declared."""
    words = *words, f"gpus={gpus}", f"gpu_memory_gb={gpu_memory_gb}"
    check = raylrl("check", *words, f"plan={tmp_path}/{gpus}-{gpu_memory_gb}.yaml")
    run = raylrl("run", *words)
    text = outcome(run.err)
    assert run.status == 2 and text in check.out
    assert text.startswith("Plan") or re.search(r"would need [\d.]+ GB.* more than .* models\.\S+\.\w+", text)
    return text


def test_run_and_check_give_the_same_plan_and_the_same_refusal(raylrl, large, tmp_path):
    assert "for 8 of 8 x 80 GB" in agreed(raylrl, tmp_path, large, 8, 80)
    assert "The policy learner would need" in agreed(raylrl, tmp_path, large, 1, 16)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("case", [*TASKS, *QWEN3_POLICIES])
def test_run_and_check_agree_on_every_model_and_hardware(raylrl, tmp_path_factory, tmp_path, case):
    folders = write_folders(tmp_path_factory.mktemp("shapes"))
    task, policy = (case, []) if case in TASKS else ("gsm8k", [f"models.policy.path={case}"])
    required_words = ["preference=Dry."] if task == "rlaif" else []
    bundled_rows = job_of(*required_words, task=task).settings.data.train  # These need no download.
    rows = [f"data.train={bundled_rows}", "data.on_bad_row=skip"]
    if task == "environment":  # It has no class of its own.
        rows.append(f"environment={PLAIN_TASK.with_name('guessing.py')}:Guessing")
    for gpus, gpu_memory_gb in HARDWARE:
        words = own_models(folders, f"task={task}", f"gpus={gpus}", *policy, *rows)
        assert agreed(raylrl, tmp_path, words, gpus, gpu_memory_gb).startswith("Plan") or (policy and gpus == 1)


@pytest.mark.parametrize("command", ["eval", "score"])
def test_a_command_that_trains_nothing_plans_only_the_roles_that_it_starts(raylrl, llama, tmp_path, command):
    line = {"messages": said("a"), "decision_truth": "stop", "info_truth": "", "cid": 1}
    rows = write_lines(tmp_path / "rows", [line | {"replies": {"policy": ["b"]}}])
    words = f"models.judge.path={llama}", f"data.train={rows}", f"data.eval={rows}", f"replies={rows}"
    # vLLM could not start with this cache, so the plan's refusal names each engine that it has planned.
    small = (f"models.{name}.engine_kwargs.kv_cache_memory_bytes=1" for name in ("policy", "judge"))
    result = raylrl(command, "task=learn2ask", *tiny(llama), *words, *small, "gpus=1", "gpu_memory_gb=24")
    assert result.status == 2 and "The judge engines would have" in result.err
    assert ("The policy engines would have" in result.err) == (command == "eval")


@pytest.mark.parametrize("words", [["gpus=8"], ["gpus=none", "gpu_memory_gb=80"]])
def test_hardware_that_makes_no_sense_is_refused(check, words):
    assert check(*words).status == 2


def test_a_warm_up_without_demonstrations_is_a_fault_and_an_agent_with_a_judge_is_none(check, judge):
    words = f"models.judge.url={judge.url}", f"data.train={PLAIN_TASK.with_name('sums.jsonl')}", "warmup.steps=1"
    result = check(*words, task=PLAIN_TASK.with_name("agent.py"))
    assert re.findall("^FAULT (.*?):", result.out, re.MULTILINE) == ["warm-up"]
    assert judge.requests


@pytest.mark.parametrize("works", [True, False])
def test_the_judge_is_tried_on_raw_logs_too(check, judge, tmp_path, works):
    logs = write_lines(tmp_path / "logs", [{"session_id": n, "messages": said("a", "b", "c", "d")} for n in range(4)])
    judge.script = lambda request: f'{verdict()}\n["symptom: cough"]' if works else "lorem ipsum"
    result = check(f"models.judge.url={judge.url}", f"data.train={logs}")
    if works:
        assert "was parsed" in result.out
    else:
        assert "no list" in faults(result)["judge"]


def test_a_run_finds_a_judge_that_cannot_work_before_it_loads_a_model(raylrl, judge, llama, tmp_path):
    judge.script = lambda request: "lorem ipsum"
    policy = shutil.copytree(llama, tmp_path / "policy")
    (policy / "model.safetensors").write_text("These could not be loaded.")
    result = raylrl("run", "task=learn2ask", *tiny(policy), f"models.judge.url={judge.url}")
    assert result.status == 1 and lines_naming(result.err, "no verdict", "trial")


@pytest.mark.parametrize(("engine", "is_refused"), [("vllm", True), ("transformers", False)])
def test_a_deterministic_hybrid_is_refused_for_vllm_on_a_gpu(raylrl, tmp_path, monkeypatch, engine, is_refused):
    monkeypatch.chdir(tmp_path)  # The plan is written there.
    folder = save(miniature_of("Qwen3.5"), tmp_path / "hybrid")
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": f"Question {number}?"} for number in range(40)])
    words = f"task={PLAIN_TASK}", f"data.train={rows}", "gpus=1", "gpu_memory_gb=80", "deterministic=true"
    result = raylrl("check", *words, f"models.policy.path={folder}", f"models.policy.engine={engine}")
    assert bool(result.status) == is_refused, result.out
    assert ("no deterministic kernels" in result.out) == is_refused
