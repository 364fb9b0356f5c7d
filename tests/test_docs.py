"""The manual agrees with the code. The examples that need a model are run in test_examples.py."""

import ast
import json
import re
import runpy
import shlex
import shutil
from importlib.util import find_spec

import pytest
import yaml

from raylrl.commands.arguments import CheckOptions, TryOptions, load_job, split_off_options
from raylrl.commands.cli import COMMANDS
from raylrl.commands.effects.check import check_settings_take_effect
from raylrl.config.overrides import parse_setting_words
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.records import Reply
from raylrl.tasks.prompts.task import PromptsSettings
from tests.support.judge import sections_of
from tests.support.local import PLAIN_TASK, job_of, local_worker, read_lines, said
from tests.support.manual import EXAMPLES, PAGES, ROOT, blocks_in, commands_in, commands_of_examples, save_files_of

LINK = re.compile(r"\]\((?!https?:)(?P<file>[^)#]*)#?(?P<anchor>[^)]*)\)")
# A dotted name in backticks, with or without a value, such as `kl.coef` or `models.policy.lr=1e-5`.
DOTTED_NAME = re.compile(r"`((?:[a-z_]+|NAME)(?:\.(?:[a-z_0-9]+|NAME))+)[`=]")
BENCHMARK_MODULE = re.compile(r"\bbenchmarks(?:\.\w+)+")
BENCHMARK_FILE = re.compile(r"(?<![\w/])benchmarks/[\w/]+\.py")
BENCHMARK_INDEX = ROOT / "benchmarks/README.md"
UNUSED_URL = "http://127.0.0.1:1/v1"  # Resolving settings makes no request.


def all_commands():
    commands = commands_of_examples()
    for page in PAGES:
        commands += commands_in(page)
    return commands


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


async def scored(job, row, **texts_by_policy):
    """Returns replies with these texts, by policy, after the job's task has scored them."""
    replies = {}
    for policy, texts in texts_by_policy.items():
        replies[policy] = [Reply(policy, text, "stop") for text in texts]
    await local_worker(job).score(Item("row", row), replies)
    return replies


def test_every_command_is_one_that_exists():
    assert {command.name for command in all_commands()} <= set(COMMANDS)


@pytest.mark.parametrize(
    "command", [command for command in all_commands() if command.names_its_task], ids=lambda command: command.line[:70]
)
def test_the_settings_of_every_command_are_accepted(command, tmp_path, monkeypatch):
    """This also covers the commands that cannot run here, as they need GPUs, a cluster or the reader's own files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    save_files_of("docs/tutorial.md", tmp_path)
    save_files_of("docs/troubleshooting.md", tmp_path)
    shutil.copy(PLAIN_TASK, "mine.py")
    (tmp_path / "learn2ask-64gpu.yaml").write_text("task: learn2ask")
    # An output would be searched for a run to resume, and some are buckets.
    arguments = [argument for argument in command.arguments if not argument.startswith("output=")]
    arguments = [argument.replace("=URL", f"={UNUSED_URL}") for argument in arguments]
    for options in (CheckOptions, TryOptions):
        _, arguments = split_off_options(arguments, options)
    check_settings_take_effect(load_job(arguments, lambda: 0, command.name), command.name)


def test_no_command_within_a_sentence_or_a_launch_file_has_a_setting_without_effect(monkeypatch):
    monkeypatch.chdir(ROOT)
    pages = [*PAGES, ROOT / "cluster/README.md", *EXAMPLES.glob("*.*")]
    pages.remove(ROOT / "docs/unread-settings.md")  # It shows commands that are refused.
    pattern = r"raylrl[ .](run|try|check|rows|prepare|score|eval) ((?:task|config)=.*?)(?:[`#]|\"\"\"|$)"
    accepted = 0
    for page in pages:
        text = page.read_text().replace("\\\n", " ").replace("=URL", f"={UNUSED_URL}").replace("/opt/raylrl/", "")
        for command, line in re.findall(pattern, text, re.MULTILINE):
            arguments = [argument for argument in shlex.split(line) if not argument.startswith("output=")]
            for options in (CheckOptions, TryOptions):
                _, arguments = split_off_options(arguments, options)
            try:
                job = load_job(arguments, lambda: 0, command)
            except UsageError:  # The command has a placeholder, such as task=NAME.
                continue
            check_settings_take_effect(job, command)
            accepted += 1
    assert accepted > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_parses_in_its_language(page):
    for block in blocks_in(page, "python"):
        compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for block in blocks_in(page, "yaml"):
        yaml.safe_load(block)
    for block in blocks_in(page, "json"):
        for record in re.split(r"\n(?=\{)", block):  # A block may hold several JSON lines.
            json.loads(record)


@pytest.mark.parametrize("page", ["docs/data.md", "docs/clusters.md"])
def test_a_pages_config_is_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (config,) = blocks_in(page, "yaml")
    (tmp_path / "config.yaml").write_text(config)
    job_of(f"config={tmp_path / 'config.yaml'}", task="prompts")


@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/troubleshooting.md", "docs/algorithms.md"])
def test_the_settings_that_a_page_recommends_exist(page):
    keys = []
    for name in DOTTED_NAME.findall((ROOT / page).read_text()):
        section = name.partition(".")[0]
        if section in PromptsSettings.model_fields and not name.endswith(".json"):
            keys.append(name)
        elif section in ("learner", "lora", "sampling"):  # The pages leave out the model's name before these.
            keys.append(f"models.policy.{name}")
    assert keys
    for key in keys:
        parse_setting_words({key: "1"}, PromptsSettings)


def test_the_code_that_the_pages_quote_is_that_of_the_examples():
    *quoted_blocks, _ = blocks_in("docs/tasks.md")  # Its last block is no example, and has a test of its own.
    quoted_blocks += [blocks_in("README.md")[-1], blocks_in("docs/judging.md")[0]]
    examples = "".join(file.read_text() for file in EXAMPLES.glob("*.py"))
    assert [block for block in quoted_blocks if block not in examples] == []


async def test_the_guides_task_with_a_setting_of_its_own_reads_it(tmp_path):
    (tmp_path / "short.py").write_text(blocks_in("docs/tasks.md")[-1])
    job = job_of("limit=4", task=tmp_path / "short.py")
    replies = await scored(job, {"messages": said("hi")}, policy=["four", "fives"])
    assert [reply.reward for reply in replies["policy"]] == [1, 0]


async def test_the_readmes_reward_function_scores_its_rows():
    job = job_of(f"reward={EXAMPLES / 'rewards.py'}:correct", task="prompts")
    row = read_lines(EXAMPLES / "small_sums.jsonl")[0]
    replies = await scored(job, job.task.validate(row), policy=[f"It is {row['answer']}.", "It is 1."])
    assert [reply.reward for reply in replies["policy"]] == [1, 0]


async def test_the_manuals_judged_task_scores_replies(judge):
    verdicts = {"please": '{"polite": 3}', "now": '{"polite": 0}', "hm": "perhaps"}
    judge.script = lambda request: verdicts[sections_of(request)["reply"]]
    job = job_of(f"models.judge.url={judge.url}", task=EXAMPLES / "polite.py")
    replies = await scored(job, {"messages": said("hi")}, policy=list(verdicts))
    assert [reply.reward for reply in replies["policy"]] == [3, 0, None]


async def test_the_manuals_joint_task_shares_its_reward():
    job = job_of(task=EXAMPLES / "rhyme.py")
    replies = await scored(job, {"messages": said("hi")}, first=["A cat.", "A dog."], second=["A hat!", "A mat"])
    assert [reply.credit for reply in replies["first"]] == [2, 0]
    assert [reply.credit for reply in replies["second"]] == [1, 1]


def test_the_migration_table_names_settings_that_exist():
    from trl import GRPOConfig

    our_names = set()
    trl_names = set()
    for line in (ROOT / "docs/migrating.md").read_text().splitlines():
        if line.startswith("| `"):
            _, our_cell, trl_cell, *_ = line.split("|")
            our_names.update(re.findall("`(.*?)`", our_cell))
            trl_names.update(re.findall("`(.*?)`", trl_cell))
    parse_setting_words({name.replace("P.", "models.policy."): "1" for name in our_names}, PromptsSettings)
    assert trl_names - set(GRPOConfig.__dataclass_fields__) == {"model", "reward_funcs", "peft_config", "tools", "k3"}


def test_every_link_between_pages_leads_to_its_heading():
    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "cluster/README.md", BENCHMARK_INDEX]:
        for link in LINK.finditer(page.read_text()):
            target = page.parent / link["file"] if link["file"] else page
            if not target.exists() or (link["anchor"] and link["anchor"] not in anchors_of(target)):
                broken_links.append((page.name, link[0]))
    assert broken_links == []


def test_every_benchmark_that_the_manual_names_exists():
    text = "\n".join(page.read_text() for page in [*PAGES, BENCHMARK_INDEX])
    modules = BENCHMARK_MODULE.findall(text)
    assert "benchmarks.gpu" in modules
    assert [module for module in modules if find_spec(module) is None] == []
    assert [file for file in BENCHMARK_FILE.findall(text) if not (ROOT / file).exists()] == []


def test_the_settings_page_is_what_the_types_give():
    script = runpy.run_path(str(ROOT / "scripts/settings_page.py"))
    assert (ROOT / "docs/settings.md").read_text() == script["page"]()
