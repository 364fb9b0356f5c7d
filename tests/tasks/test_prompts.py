import re
from statistics import fmean
from types import SimpleNamespace

import datasets
import pytest
import torch

from raylrl import Reply
from raylrl.data.items import Item
from raylrl.errors import TaskError
from raylrl.rows.sources import read_sources
from raylrl.tasks.prompts.rewards import RewardFunction
from raylrl.tasks.prompts.transcripts import Transcript
from tests.support.judge import sections_of
from tests.support.local import PLAIN_TASK, job_of, local_worker, said, write_lines
from tests.support.messages import lines_naming, naming
from tests.support.models import CALL
from tests.support.runs import tiny, verl_rows
from tests.support.turns import dictated

FROM_TRL = """
from trl.rewards import *

overlong = get_soft_overlong_punishment(max_completion_len=24, soft_punish_cache=20)
repetition = get_repetition_penalty_reward(ngram_size=2)
cosine = get_cosine_scaled_reward(max_len=40)
"""
MINE = """
import asyncio, multiprocessing, signal, sys, time
import numpy

async def slow(prompts, completions, trainer_state, log_metric, log_extra):
    await asyncio.sleep(0)
    log_metric("step", trainer_state.global_step)
    log_extra("echo", [prompt + text for prompt, text in zip(prompts, completions)])
    return [len(text) if text != "none" else None for text in completions]

def topical(completions, topic):
    return asyncio.run(asyncio.sleep(0, [name and 10 for name in topic]))

def alarmed(solution_str, **others):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(9)
    except ZeroDivisionError:
        return 9**9**9 if solution_str == "spin" else 1

def helper(text):
    raise TimeoutError(text)

def broken(completions, **columns):
    return [helper(text) for text in completions]

def nothing(): ...

def forking(solution_str, extra_info):
    (child := multiprocessing.Process(target=nothing)).start()
    child.join()
    extra_info["seen"] = extra_info.get("seen", 0) + 1
    return {"score": child.exitcode == 0, "seen": numpy.float32(extra_info["seen"])}

def calls(solution_str): return solution_str.count("<tool_call>")
def running(completions): return [len(completions) * eval(text, {"exit": sys.exit}) for text in completions]
def extreme(solution_str): return {"score": solution_str == "good" or -sys.float_info.max, "pred": numpy.str_("A")}
def length(completions, trainer_state): return [trainer_state.max_steps] * len(completions)
def scalar(completions): return 1.0
def table(completions): return [numpy.ones(2) for _ in completions]
def popping(solution_str, ground_truth, extra_info): return ground_truth.pop() + extra_info["bonus"].pop()
def factory(size): ...
def needy(completions, gold): ...
def roles(completions): return [len(turns) for turns in completions]
def add(a: int, b: int): return a + b
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    file = tmp_path_factory.mktemp("mine") / "mine.py"
    file.write_text(MINE)
    return file


async def scored(job, row, *texts, ids=lambda text: []):
    replies = [Reply("policy", text, "stop", token_ids=ids(text), versions=[7]) for text in texts]
    await local_worker(job).score(Item("row-1", job.task.validate(row)), {"policy": replies})
    return replies


@pytest.mark.slow
async def test_trls_own_reward_functions_give_the_values_that_they_give_under_trl(llama, tmp_path, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)  # After a learner in this process, accelerate would look for its peers.
    (tmp_path / "made.py").write_text(FROM_TRL)
    names = [f"trl.rewards:{name}_reward" for name in ("accuracy", "reasoning_accuracy", "think_format")]
    names += [f"{tmp_path / 'made.py'}:{name}" for name in ("overlong", "repetition", "cosine")]
    weights = [1.0, 0.5, 0.25, 2.0, 3.0, -1.0]
    job = job_of(
        f"reward={','.join(names)}", f"reward_weights={weights}", "rollout.processes=1", *tiny(llama), task="prompts"
    )
    texts = [r"<think>a</think> \boxed{\frac{1}{2}}", r"\boxed{0.5}", r"\boxed{3}", "no no no no no no no"]
    rows = [{"prompt": said("Half?"), "solution": solution} for solution in (r"$\frac{1}{2}$", "")]
    encode = job.chat("policy").encode_reply
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], reward_weights=weights)
    trl = GRPOTrainer(
        str(llama), [job.user_function(name).load() for name in names], config, datasets.Dataset.from_list(rows)
    )
    for row in rows:
        completions = [[{"role": "assistant", "content": text}] for text in texts]
        theirs = trl._calculate_rewards([row] * 4, [row["prompt"]] * 4, completions, list(map(encode, texts)))
        replies = await scored(job, row, *texts, ids=encode)
        metric_names = [f"reward/{name.rpartition(':')[2]}" for name in names]
        ours = [[reply.metrics.get(name, torch.nan) for name in metric_names] for reply in replies]
        torch.testing.assert_close(torch.tensor(ours).float(), theirs, equal_nan=True)
        assert [reply.reward for reply in replies] == pytest.approx(
            (theirs * trl.reward_weights).nansum(1).tolist(), abs=1e-5
        )
        accuracies = theirs[:, 0]
        if row["solution"]:
            assert accuracies.tolist() == [1, 1, 0, 0]
        else:
            assert accuracies.isnan().all()


async def test_rewards_are_weighted_and_logged_by_name_and_none_does_not_apply(mine):
    job = job_of(f"reward=[{mine}:slow,{mine}:topical]", "reward_weights=2,0.5", task="prompts")
    replies = await scored(job, {"prompt": "Q: ", "topic": "x"}, "abc", "none")
    assert [reply.reward for reply in replies] == [2 * 3 + 5, 5]
    assert replies[0].metrics == {"step": 7, "reward/slow": 3, "reward/topical": 10}
    assert replies[0].info == {"echo": "Q: abc"}
    assert [reply.reward for reply in await scored(job, {"prompt": "Q: "}, "abc", "none")] == [6, None]


async def test_alarms_work_and_a_spinning_function_costs_only_its_reply(mine):
    job = job_of(f"reward={mine}:alarmed,{mine}:slow", "reward_timeout_s=1", task="prompts")
    fine, worst, lost = await scored(job, {"prompt": "Q"}, "fine", "a", "spin")
    assert (fine.reward, worst.reward, lost.reward, lost.failure) == (5, 2, 2, "timeout")
    assert lines_naming(lost.info["failure"], "alarmed", "not finish", "1 s")


async def test_a_reply_that_ends_trls_kind_of_reward_ranks_last_and_the_others_are_scored_together(mine):
    replies = await scored(job_of(f"reward={mine}:running", task="prompts"), {"prompt": "Q"}, "1", "exit(0)", "3")
    assert [(reply.reward, reply.failure) for reply in replies] == [(2 * 1, None), (2, "timeout"), (2 * 3, None)]


async def test_numpys_text_and_the_lowest_float_do_not_end_a_run(mine):
    replies = await scored(job_of(f"reward={mine}:extreme", task="prompts"), {"prompt": "Q"}, "a", "b", "good")
    assert fmean(reply.reward for reply in replies) < replies[2].reward == 1
    assert replies[0].info == {"extreme/pred": "A"}


async def test_a_reward_is_told_the_runs_length_under_epochs(mine, llama):
    worker = local_worker(job_of(f"reward={mine}:length", "epochs=2", *tiny(llama), task="prompts"))
    episode = await worker.rollout(Item("row", worker._task.validate({"prompt": "Q"})), "1-0", 17)
    assert {reply.reward for reply in episode.replies} == {17}


async def test_a_fault_in_a_reward_shows_the_users_frames_and_the_row_and_no_others(mine):
    with pytest.raises(TaskError) as fault:
        await scored(job_of(f"reward={mine}:broken", task="prompts"), {"prompt": "Why?"}, "because")
    places = re.findall(r'^  File "(.*)", line \d+, in (.*)', str(fault.value), re.MULTILINE)
    assert {file for file, _ in places} == {str(mine)}
    assert (places[0][1], places[-1][1]) == ("broken", "helper")
    assert "row row-1" in str(fault.value)
    assert str(fault.value).endswith('TimeoutError: because\nThe row: {"prompt": "Why?"}')
    with pytest.raises(Exception, match=naming("scalar", "1.0", "list")):
        await scored(job_of(f"reward={mine}:scalar", task="prompts"), {"prompt": "Why?"}, "because")


async def test_a_reward_may_start_processes_change_its_arguments_and_return_numpy(mine):
    replies = await scored(
        job_of(f"reward={mine}:forking", task="prompts"), {"prompt": "Q", "extra_info": {"a": 1}}, "a", "b"
    )
    assert [(reply.reward, reply.metrics["forking/seen"]) for reply in replies] == [(1, 1), (1, 1)]


async def test_verls_function_gets_verls_row(tmp_path):
    file = verl_rows(tmp_path / "train.parquet")
    job = job_of(f"reward={PLAIN_TASK.with_name('rewards.py')}:compute_score", f"data.train={file}", task="prompts")
    replies = await scored(job, read_sources(job)[0].items[3].row, "#### 6", "7", "none")
    assert [(reply.reward, reply.metrics["compute_score/has_number"]) for reply in replies] == [(1, 1), (0, 1), (0, 0)]


async def test_a_rubric_is_scored_by_the_judge_and_its_failure_leaves_the_reply_unscored(judge, mine):
    judge.script = lambda request: {"good": '{"score": 8}', "odd": "hm"}[sections_of(request)["reply"]]
    words = (
        "rubric=Be kind: # really, [sic]",
        "rubric_weight=10",
        f"models.judge.url={judge.url}",
        f"reward={mine}:slow",
    )
    good, odd = await scored(job_of(*words, task="prompts"), {"prompt": "Q", "reference": "Gold."}, "good", "odd")
    assert (good.reward, good.metrics["reward/rubric"], odd.reward) == (12, 0.8, None)
    assert "Be kind: # really, [sic]" in str(judge.requests[0])
    assert "Reference: Gold." in str(judge.requests[0])


async def test_with_tools_a_completion_is_all_of_its_turns(llama, mine):
    job = job_of(f"reward={mine}:roles,{mine}:calls", f"tools={mine}:add", task="prompts")
    ctx = dictated(llama, CALL, "No.", "Five.", words=["batch.group_size=2"])
    assert [reply.reward for reply in await job.task.rollout({"prompt": said("2 + 3?")}, ctx)] == [3 + 1, 1]


def test_every_layout_gives_the_same_ids_without_the_answer(llama, tmp_path):
    question = "What is 0 + 0?"
    rows = [
        {"prompt": question},
        {"prompt": said(question), "completion": "0"},
        {"prompt": f'[{{"role": "user", "content": "{question}"}}]'},
        {"messages": said(question, "0")},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "0"}]},
    ]
    files = write_lines(tmp_path / "rows.jsonl", rows), verl_rows(tmp_path / "rows.parquet", 1)
    for file in files:
        job = job_of(*tiny(llama), f"data.train={file}", task="prompts")
        for item in read_sources(job)[0].items:
            assert job.task.first_prompts(item.row) == {"policy": said(question)}
            assert job.task.validate(item.row) == item.row
            assert job.task.demonstrations(item.row) == (
                {"policy": [said(question, "0")]} if "completion" in item.row else {}
            )


@pytest.mark.parametrize(
    ("words", "facts"),
    [
        ("", ["Give a reward"]),
        ("rubric=Kind.", ["rubric", "needs", "judge"]),
        ("reward=missing.py:f", ["Cannot read", "reward", "missing.py"]),
        ("reward=no_such_package:f", ["No module named 'no_such_package'"]),
        ("reward={}:slw", ["Did you mean", "slow"]),
        ("reward={}:factory", ["must take", "`completions`"]),
        ("reward={}:needy", ["needy", "needs", "gold", "prompts"]),
        ("reward={}:slow reward_weights=[1,2]", ["2 weights", "1"]),
        ("reward={0}:slow,{0}:slow", ["two", "named", "slow"]),
        ("reward={}:slow tools={}:factory", ["size", "parameter", "type"]),
        (
            f"reward={PLAIN_TASK.with_name('rewards.py')}:compute_score",
            ["line 1", "reward_model.ground_truth", "missing"],
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(raylrl, llama, mine, tmp_path, words, facts):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Q"}])
    result = raylrl(
        "run", "task=prompts", "profile=cpu", f"data.train={rows}", *tiny(llama), *words.format(mine, mine).split()
    )
    assert result.status == 2 and lines_naming(result.err, *facts)


async def test_several_numbers_for_one_reply_are_refused_with_the_rewards_name(mine):
    with pytest.raises(Exception, match=naming("table", "expected a number or None")):
        await scored(job_of(f"reward={mine}:table", task="prompts"), {"prompt": "Why?"}, "because")


async def test_a_reward_that_changes_a_list_in_its_row_scores_every_reply_alike(mine):
    row = {"prompt": "Q", "ground_truth": [1, 2], "extra_info": {"bonus": [10, 20]}}
    replies = await scored(job_of(f"reward={mine}:popping", task="prompts"), row, "a", "b")
    assert [reply.reward for reply in replies] == [22, 22]


def test_a_reward_in_this_process_cannot_change_the_tool_calls_of_a_reply():
    def clearing(completions):
        completions[0][0]["tool_calls"].clear()
        return [0]

    transcript = Transcript([{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}], "", [], 0)
    reward = RewardFunction(SimpleNamespace(name="clearing", load=lambda: clearing))
    reward({"prompt": said("Q")}, [transcript])
    assert transcript.messages[0]["tool_calls"] == [{"id": "1"}]
