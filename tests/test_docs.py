import re
import runpy
from pathlib import Path

from raylrl.config.overrides import parse_words
from raylrl.data.items import Item
from raylrl.records import Reply
from raylrl.tasks.prompts.task import PromptsSettings
from tests.support.judge import sections_of
from tests.support.local import PLAIN_TASK, job_of, local_worker, read_lines, said

ROOT = Path(__file__).parents[1]


def blocks_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def python_in(page):
    return blocks_in(page)[0]


async def test_the_guides_code_is_that_of_the_examples_but_for_its_last_task_which_runs(tmp_path):
    *quoted, last = blocks_in("docs/tasks.md")
    examples = "".join(it.read_text() for it in (ROOT / "examples").glob("*.py"))
    assert len(quoted) == 5 and not [it for it in quoted if it not in examples]
    (tmp_path / "short.py").write_text(last)
    replies = [Reply("policy", text, "stop") for text in ("four", "fives")]
    await local_worker(job_of("limit=4", task=tmp_path / "short.py")).score(
        Item("row", {"messages": said("hi")}), {"policy": replies}
    )
    assert [reply.reward for reply in replies] == [1, 0]


async def test_the_readmes_reward_function_scores_its_rows():
    job = job_of(f"reward={ROOT / 'examples/rewards.py'}:correct", task="prompts")
    row = read_lines(ROOT / "examples/small_sums.jsonl")[0]
    replies = [Reply("policy", text, "stop") for text in (f"It is {row['answer']}.", "It is 1.")]
    await local_worker(job).score(Item("row", job.task.validate(row)), {"policy": replies})
    assert [reply.reward for reply in replies] == [1, 0]


def test_the_migration_table_names_settings_that_exist():
    from trl import GRPOConfig

    rows = [line.split("|") for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line[:3] == "| `"]
    ours, trls = ({it for row in rows for it in re.findall("`(.*?)`", row[column])} for column in (1, 2))
    parse_words({it.replace("P.", "models.policy."): "1" for it in ours}, PromptsSettings)
    assert trls - set(GRPOConfig.__dataclass_fields__) == {"model", "reward_funcs", "peft_config", "tools", "k3"}


def test_every_link_between_pages_leads_to_its_heading():
    for page in [*ROOT.glob("*.md"), ROOT / "cluster/README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], (
                page.name,
                anchor,
            )


def test_the_readmes_task_is_the_example_that_the_tests_train():
    assert blocks_in("README.md")[-1] in PLAIN_TASK.read_text()


async def test_the_manuals_judged_task_scores_replies(judge):
    assert python_in("docs/judging.md") == (ROOT / "examples/polite.py").read_text()
    answers = {"please": '{"polite": 3}', "now": '{"polite": 0}', "hm": "perhaps"}
    judge.script = lambda request: answers[sections_of(request)["reply"]]
    worker = local_worker(job_of(f"models.judge.url={judge.url}", task=ROOT / "examples/polite.py"))
    replies = [Reply("policy", text, "stop") for text in ("please", "now", "hm")]
    await worker.score(Item("row", {"messages": said("hi")}), {"policy": replies})
    assert [reply.reward for reply in replies] == [3, 0, None]


async def test_the_manuals_joint_task_shares_its_reward():
    texts = {"first": ["A cat.", "A dog."], "second": ["A hat!", "A mat"]}
    given = {name: [Reply(name, it, "stop") for it in each] for name, each in texts.items()}
    await local_worker(job_of(task=ROOT / "examples/rhyme.py")).score(Item("row", {"messages": said("hi")}), given)
    assert [[reply.credit for reply in each] for each in given.values()] == [[2, 0], [1, 1]]


def test_the_settings_page_is_what_the_types_give():
    assert (ROOT / "docs/settings.md").read_text() == runpy.run_path(str(ROOT / "scripts/settings_page.py"))["page"]()
