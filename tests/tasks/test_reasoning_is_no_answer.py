"""The built-in tasks and the judges grade what follows a reply's reasoning."""

import json

import pytest

from raylrl import Reply, Rubric
from raylrl.commands.selftest.tiny import TEMPLATE
from raylrl.data.items import Item
from raylrl.rows.sources import read_sources
from tests.support.judge import longer_wins, sections_of, verdict
from tests.support.local import context_of, job_of, local_worker, replies_of, said
from tests.support.turns import dictated

SUM = {"question": "What is the total?", "answer": "#### 1200"}
OPENING_CUE = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


async def scored(job, row, **texts):
    given = {}
    for model, model_texts in texts.items():
        given[model] = [Reply(model, text, "stop") for text in model_texts]
    await local_worker(job).score(Item("row", job.task.validate(row)), given)
    return [reply for replies in given.values() for reply in replies]


def first_row(job):
    return read_sources(job)[0].items[0].row


def reasoning_policy(llama, tmp_path, *turns):
    """Its template's cue opens the reasoning."""
    template = tmp_path / "template.jinja"
    template.write_text(OPENING_CUE)
    return dictated(llama, *turns, words=[f"models.policy.chat_template={template}", "batch.group_size=3"])


async def test_gsm8k_does_not_grade_a_guess_in_the_reasoning():
    rewards = {
        r"<think>Perhaps \boxed{1100}.</think> It is \boxed{1200}.": 1,
        r"Perhaps \boxed{1100}.</think> It is 1200.": 1,
        r"<think>Perhaps \boxed{1200}.</think> It is 900.": 0,
        r"<think>Perhaps \boxed{1200}.": 0,
        r"Let me see. <think>Perhaps \boxed{1200}.": 0,
    }
    replies = await scored(job_of(task="gsm8k"), SUM, policy=rewards)
    assert {reply.text: reply.reward for reply in replies} == rewards


async def test_reasoning_that_the_cue_opened_must_be_closed(llama, tmp_path):
    ctx = reasoning_policy(
        llama, tmp_path, r"Perhaps \boxed{1200}.", r"\boxed{1200}? " + "Wait. " * 99, r"Hm.</think>\boxed{1200}"
    )
    replies = await job_of(task="gsm8k").task.rollout(SUM, ctx)
    assert [(reply.truncated, reply.reward) for reply in replies] == [(False, 0), (True, 0), (False, 1)]


async def test_a_prefill_goes_on_with_the_reasoning_that_the_cue_opened(llama, tmp_path):
    policy = reasoning_policy(llama, tmp_path, " 4", " 4</think>\n\nFive.").model("policy")
    replies = await policy.sample([*said("Add."), {"role": "prefill", "content": "I guess " * 20}], n=2)
    assert [reply.answer for reply in replies] == ["", "Five."]


async def test_a_reply_that_is_held_to_a_pattern_is_all_answer(llama, tmp_path):
    ctx = reasoning_policy(llama, tmp_path, "yes")
    ctx.is_eval = True
    (reply,) = await ctx.model("policy").sample("Well?", pattern="yes|no")
    assert reply.answer == "yes"


async def test_code_does_not_run_a_draft_in_the_reasoning():
    draft = "<think>\n```python\ndef double(n): return 2 * n\n```\n"
    row = {"prompt": "Double.", "tests": ["assert double(2) == 4"]}
    texts = draft, draft + "</think>I give up.", "<think>Easy.</think>\ndef double(n): return n + n"
    replies = await scored(job_of(task="code", command="score"), row, policy=texts)
    assert [reply.reward for reply in replies] == [0, 0, 1]


async def test_learn2ask_does_not_stop_for_thinking_of_it(judge):
    judge.script = lambda request: verdict()
    row = {"cid": "1_1", "messages": said("I cough."), "decision_truth": "continue", "info_truth": "dry"}
    texts = "Is it dry?", "<think>Not <stop /> yet.</think>\nIs it dry?"
    plain, reasoned = await scored(job_of(f"models.judge.url={judge.url}"), row, policy=texts)
    assert plain.reward == reasoned.reward > 0 and "yet" not in str(judge.requests)


async def test_writing_measures_only_the_texts():
    job = job_of(task="tldr", command="score")
    short = "My cat is ill."
    long = "My cat has been ill for days, and so we went to see the vet."
    plain = await scored(job, first_row(job), agent_0=[short], agent_1=[long])
    reasoned = await scored(job, first_row(job), agent_0=[f"<think>{long * 3}</think>{short}"], agent_1=[long])
    assert plain[0].metrics == reasoned[0].metrics


async def test_reflection_reads_no_notes_from_reasoning_that_the_cue_opened():
    job = job_of(task="reflection", command="score")
    notes = json.dumps({"user_preferences_reasoning": "They said so.", "agent_notes": "Be brief."})
    reply = Reply("policy", notes, "stop", starts_in_reasoning=True)
    await local_worker(job).score(Item("row", first_row(job)), {"policy": [reply]})
    assert reply.reward == 0


async def test_text2chart_takes_the_program_after_the_reasoning(llama):
    text = "\n```\n<think>\n```python\nplt.pie([1])\n```\n</think>\n```python\nplt.bar([1], [1])\n```"
    ctx = dictated(llama, text)
    policy = ctx.model("policy")
    ctx.model = lambda name: policy
    row = {"description": "A bar chart.", "code": "plt.plot([1])"}
    ((_, sampled),) = await job_of(task="text2chart").task.preferences(row, ctx)
    assert "plt.bar" in sampled and "plt.pie" not in sampled


@pytest.mark.parametrize("way", ["grade", "compare"])
async def test_a_judge_is_not_shown_the_reasoning_as_the_reply(judge, way):
    ctx = context_of(f"models.judge.url={judge.url}")
    replies = replies_of("<think>Thank you so very much, dear friend.</think>\nNo.", "No, thanks.")
    if way == "grade":
        judge.script = lambda request: '{"polite": 0}'
        await ctx.grade(replies[0], Rubric("Is it polite?", {"polite": (0, 3)}))
        assert sections_of(judge.requests[0])["reply"] == "No."
    else:
        judge.script = longer_wins
        assert await ctx.compare(replies, "Polite.") == [-0.5, 0.5]


@pytest.mark.parametrize("prompt_ids", [[], [1]])
@pytest.mark.parametrize(
    "text",
    [
        "def f(s): return s.split('</think>')[-1]",
        "```python\n# Drop all before </think>\nTAGS = '''\n<think>\n'''\n```",
        're.sub(r"x<think>y.*?</think>", "", text)',
        "Wrap it in <think> tags. The answer is 4.",
        "It's `<think>` that opens it, and </think> that closes it.",
    ],
)
def test_a_tag_that_is_only_mentioned_is_part_of_the_answer(text, prompt_ids):
    assert Reply("policy", text, "stop", prompt_ids=prompt_ids).answer == text
    assert Reply("policy", f"<think>Hm.</think>\n{text}", "stop", prompt_ids=prompt_ids).answer == text
    assert Reply("policy", f"Hm.</think>{text}", "stop", prompt_ids=prompt_ids, starts_in_reasoning=True).answer == text


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("You fool.</think>\nThanks.", "You fool.</think>\nThanks."),
        ("<think>Hm.</think>You fool.</think>\nThanks.", "You fool.</think>\nThanks."),
        ("You fool. <think>Hm.</think>Thanks.", "You fool. Thanks."),
        ("<think>Hm.</think>\n<think>Perhaps 4.", ""),
        ("Let's see <think>It's 4", "Let's see "),
    ],
)
def test_only_what_was_opened_as_reasoning_is_left_out(text, answer):
    assert Reply("policy", text, "stop", prompt_ids=[1]).answer == answer
