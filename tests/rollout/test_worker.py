"""A user's task, against a real engine and a scripted judge."""

import textwrap

import numpy as np
import pytest

from raylrl.commands.selftest.tiny import EOS, TEMPLATE, save, tiny_model
from raylrl.data.items import Item
from raylrl.errors import RunError, UsageError
from raylrl.learner.logprobs import LogProbModel
from raylrl.report.metrics import episode_metrics
from raylrl.training.batches import example_of, scored_groups
from tests.support.batches import examples_of
from tests.support.judge import Answer
from tests.support.local import job_of, local_worker, said
from tests.support.messages import naming
from tests.support.models import gap

SAMPLE = "replies = await ctx.model('policy').sample(row['messages'], n=3)\n"


@pytest.fixture
def episode_of(tmp_path, llama):
    async def run(body, *words, episode_id="1-0"):
        file = tmp_path / "mine.py"
        header = "from raylrl import Task\nclass Mine(Task):\n    async def rollout(self, row, ctx):\n"
        file.write_text(header + textwrap.indent(textwrap.dedent(body), " " * 8))
        model = [f"models.policy.{word}" for word in (f"path={llama}", "dtype=float32", "sampling.max_tokens=10")]
        worker = local_worker(job_of(*model, *words, task=file))
        return await worker.rollout(Item("row-7", {"messages": said("hello")}), episode_id)

    return run


async def test_seeds_differ_by_call_episode_and_run_and_a_rerun_matches(episode_of):
    body = SAMPLE + "return replies + await ctx.model('policy').sample(row['messages'], n=3)"
    runs = [await episode_of(body), await episode_of(body, episode_id="2-0"), await episode_of(body, "seed=1")]
    tokens = [tuple(reply.token_ids) for episode in runs for reply in episode.replies]
    assert len(set(tokens)) == 18
    assert [tuple(reply.token_ids) for reply in (await episode_of(body)).replies] == tokens[:6]
    assert [reply.group for reply in runs[0].replies] == ["0", "0", "0", "1", "1", "1"]


async def test_turns_keep_parity_under_a_history_rewriting_template_and_spare_vocabulary(episode_of, tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.lm_head.weight.data[320:] *= 3  # Favours rows that the tokenizer lacks.
    rewriting = TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content.split('a')[-1] if m.role == 'assistant' else m.content }}"
    )
    (tmp_path / "template.jinja").write_text(rewriting)
    body = """
        policy = ctx.model("policy")
        (first,) = await policy.sample(row["messages"], max_tokens=30)
        (second,) = await policy.continue_from(first, "go on")
        first.reward = second.reward = 1
        return [first, second]
    """
    words = (
        f"models.policy.path={save(model, tmp_path / 'model')}",
        f"models.policy.chat_template={tmp_path / 'template.jinja'}",
    )
    episode = await episode_of(body, *words)
    first, second = episode.replies
    assert max(first.token_ids) >= 320 and second.parent == first.id
    assert second.prompt_ids[: len(first.prompt_ids + first.token_ids)] == first.prompt_ids + first.token_ids
    # The sampled ids are not what their text would tokenise to, and they are what the learner gets.
    assert job_of(*words).chat("policy").encode_reply(first.text, add_stop_token=False) != first.token_ids
    module = LogProbModel(model, [EOS])
    examples = list(map(example_of, episode.replies))
    tree = module.pack_examples(examples)
    assert gap(module(tree)[0], np.concatenate([first.logprobs, second.logprobs])) < 1e-4
    assert len(tree.input_ids) == len(second.prompt_ids + second.token_ids) - 1


@pytest.mark.parametrize(("mode", "rewards"), [("exclude", [3, None, 3]), ("zero", [3, 2, 3])])
async def test_a_timed_out_verdict_leaves_the_baseline_despite_other_reward_parts(episode_of, judge, mode, rewards):
    judge.script = lambda request: Answer("1", delay_s=3 if len(judge.requests) == 2 else 0)
    body = (
        SAMPLE
        + "for reply in replies:\n"
        + "    reply.reward = 2 + float(await ctx.judge(reply, row['messages']) or 0)\n"
        + "return replies"
    )
    words = f"models.judge.url={judge.url}", "models.judge.timeout_s=1", "models.judge.retries=0"
    episode = await episode_of(body, *words, f"on_judge_failure={mode}")
    assert [reply.reward for reply in episode.replies] == rewards
    assert "timed out" in episode.replies[1].judge_failure
    if mode == "exclude":
        examples = examples_of(scored_groups("policy", [episode]), job_of().settings)
        assert [example.advantage for example in examples.values()] == [0, 0]


async def test_a_failure_that_the_task_does_not_catch_leaves_the_episode_unscored(episode_of, judge):
    judge.script = lambda request: Answer("overloaded", status=400)
    body = SAMPLE + "replies[0].reward = 1\nawait ctx.model('judge').sample('hi')"
    episode = await episode_of(body, f"models.judge.url={judge.url}")
    assert [(reply.reward, "overloaded" in reply.judge_failure) for reply in episode.replies] == [(None, True)] * 3


async def test_only_direct_answers_of_a_frozen_model_are_counted_on_the_episode(episode_of, judge):
    body = (
        SAMPLE + "await ctx.judge(replies[0], row['messages'])\nawait ctx.model('judge').sample('hi', n=2)\nreturn []"
    )
    assert (await episode_of(body, f"models.judge.url={judge.url}")).frozen_reply_count == 2


async def test_input_too_long_for_the_judge_is_reported_not_cut(episode_of, llama):
    body = SAMPLE + "await ctx.judge(replies[0], [{'role': 'user', 'content': 'x' * 99}])\nreturn replies"
    words = f"models.judge.path={llama}", "models.judge.max_model_len=100", "models.judge.sampling.max_tokens=8"
    assert "too long" in (await episode_of(body, *words)).replies[0].judge_failure


async def test_a_trajectory_that_fills_its_context_ranks_last_and_its_group_is_kept(episode_of):
    body = """
    import asyncio
    async def play(reply, said):
        for _ in range(1 + (len(said) < 9)):
            reply = await ctx.model('policy').extend(reply, said)
        return reply
    first = await ctx.model('policy').sample(row['messages'], n=3)
    replies = await asyncio.gather(*map(play, first, ['a', 'b', 'x' * 5000]))
    for reply, reward in zip(replies, (1, 2, 9)):
        reply.reward = reward
    return replies
    """
    episode = await episode_of(body)
    assert [(reply.reward, len(reply.turns), reply.failure) for reply in episode.replies] == [
        (1, 3, None),
        (2, 3, None),
        (1, 1, "context"),
    ]
    assert episode.counts["replies/failed/context"] == 1 and not episode.abort_reason


async def test_an_agent_that_lets_a_full_context_escape_ranks_last_and_its_group_is_kept(episode_of):
    body = """
    import asyncio, openai
    async def attempt(said, reward):
        async with ctx.model('policy').endpoint() as endpoint:
            api = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
            for text in ('hi', said):
                await api.chat.completions.create(model='any', messages=[{'role': 'user', 'content': text}])
        endpoint.reply.reward = reward
        return endpoint.reply
    return await asyncio.gather(attempt('a', 1), attempt('x' * 5000, 9))
    """
    fine, failed = (await episode_of(body)).replies
    assert (fine.reward, failed.reward, failed.credit, failed.failure) == (1, 1, 0, "context")


async def test_a_reply_that_a_tasks_own_check_dies_on_ranks_last(episode_of):
    body = """
    import sys
    from raylrl import SandboxFailure
    replies = await ctx.model('policy').sample(row['messages'], n=3, min_tokens=9)
    for reward, reply in enumerate(replies):
        try:
            reply.reward = await ctx.call(lambda text, reward: reward or sys.exit(0), reply.text, reward)
        except SandboxFailure:
            pass
    return replies
    """
    assert [(reply.reward, reply.failure) for reply in (await episode_of(body)).replies] == [
        (1, "timeout"),
        (1, None),
        (2, None),
    ]


async def test_an_alias_samples_from_its_target_with_its_own_settings(episode_of):
    words = "models.critic.alias=policy", "models.critic.sampling.max_tokens=2"
    (reply,) = (await episode_of("return await ctx.model('critic').sample('hi')", *words)).replies
    assert (reply.model, len(reply.token_ids)) == ("policy", 2)


async def test_a_reward_that_is_not_finite_is_unscored(episode_of):
    body = SAMPLE + "for reply, value in zip(replies, ['nan', 'inf', '1']):\n"
    body += "    reply.reward = float(value)\nreturn replies"
    assert [reply.reward for reply in (await episode_of(body)).replies] == [None, None, 1]


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("return row['answer']", RunError, r"(?s)row-7.*mine.py\", line 4.*KeyError: 'answer'"),
        (SAMPLE, RunError, naming("row-7", "returned None", "list")),
        (SAMPLE + "replies[0].reward = 'good'\nreturn replies", RunError, naming("row-7", "reward", "not a number")),
        ("from raylrl import Reply\nreturn [Reply('policy', 'a', 'stop')]", RunError, "no policy sampled"),
        ("ctx.model('polcy')", UsageError, "Did you mean policy"),
        ("ctx.model('judge')", UsageError, naming("models.judge.path", "models.judge.url")),
        ("await ctx.model('policy').sample('x' * 5000)", UsageError, naming("row-7", "prompt", "too long")),
        ("raise SystemExit(0)", RunError, "(?s)row-7.*SystemExit: 0"),
        ("return (", UsageError, r"(?s)mine.py does not load.*SyntaxError"),
    ],
)
async def test_a_fault_in_a_task_is_named(episode_of, body, kind, message):
    with pytest.raises(kind, match=message):
        await episode_of(body)


@pytest.mark.parametrize("hook", ["prepare", "preferences"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", naming("row-7", "returned None", "list")),
        ("return (row[key] for key in ['answer'])", r"(?s)row-7.*mine.py\", line 4.*KeyError: 'answer'"),
    ],
)
async def test_a_hook_that_returns_nothing_or_a_failing_generator_names_its_row(tmp_path, llama, hook, body, message):
    file = tmp_path / "mine.py"
    file.write_text(
        f"from raylrl import Task\nclass Mine(Task):\n    async def {hook}(self, row, ctx):\n        {body}\n"
        "    async def rollout(self, row, ctx):\n        return []\n"
    )
    worker = local_worker(job_of(f"models.policy.path={llama}", task=file))
    item = Item("row-7", {})
    with pytest.raises(RunError, match=message):
        await (worker.prepare(item) if hook == "prepare" else worker.preferences(item, "1-0"))


async def test_a_prompt_that_turns_out_too_long_can_be_skipped_and_counted(episode_of):
    episode = await episode_of("await ctx.model('policy').sample('x' * 5000)", "data.on_bad_row=skip")
    assert (episode.replies, episode.counts) == ([], {"rows/skipped": 1})


async def test_a_prefill_is_prompt_and_not_reply_and_stays_in_the_dialogue(episode_of, llama):
    body = """
        prompt = [*row["messages"], {"role": "prefill", "content": "Well<|end|>"}]
        (first,) = await ctx.model("policy").sample(prompt)
        return [first, *await ctx.model("policy").continue_from(first, "go on")]
    """
    first, second = (await episode_of(body)).replies
    chat = job_of(f"models.policy.path={llama}").chat("policy")
    assert first.prompt_ids == chat.encode_prompt(said("hello")) + chat.encode_reply(
        "Well<|end|>", add_stop_token=False
    )
    assert second.prompt == said("hello", f"Well<|end|>{first.text}", "go on")
    assert first.prefill == "Well<|end|>"


@pytest.mark.parametrize("files", ["{'t.csv': Path('/no/such/fixture.csv')}", "{'../t.csv': 'v'}"])
async def test_a_fault_of_the_sandbox_is_unscored_even_where_a_judges_is_zero(episode_of, files):
    body = (
        f"from pathlib import Path\n{SAMPLE}replies[0].reward = 1\nawait ctx.sandbox.run('', {files})\nreturn replies"
    )
    episode = await episode_of(body, "on_judge_failure=zero")
    assert [reply.reward for reply in episode.replies] == [None] * 3
    assert ".csv" in episode.replies[0].dropped


async def test_a_group_computes_its_prompt_once_and_the_cache_hit_rate_says_so(episode_of):
    episode = await episode_of(SAMPLE + "return replies")
    metrics = episode_metrics([episode, episode])
    assert metrics["policy/cache_hit_rate"] == pytest.approx(2 / 3)
    assert metrics["policy/prefill_tokens"] == 2 * len(episode.replies[0].prompt_ids)
