"""Each test compares with the same rows read under no cache, or sees that the file was read anew."""

import json
import os
import shutil
import time

import psutil
import pytest

from raylrl.data import cache
from raylrl.errors import UsageError
from raylrl.rows import sources
from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import check_prompt_length, read_source
from tests.support.local import PLAIN_TASK, job_of, write_lines

ROWS = [{"messages": f"cough {number}", "session_id": number} for number in range(20)]
TASK = """
from pathlib import Path
from raylrl import Task
from {name}_helper import SUFFIX

class Mine(Task):
    async def rollout(self, row, ctx): ...

    def validate(self, row):
        return row | {{"note": Path(__file__).with_name("note.txt").read_text() + SUFFIX}}
"""
DECLARED = """
    def validation_inputs(self):
        return Path(__file__).with_name("note.txt").read_text()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: time.time())
    return tmp_path / "cache/rows"


@pytest.fixture
def reads(monkeypatch):
    """The sources that have been read, rather than taken from the cache."""
    names, read_records = [], sources.read_records

    def noted_read(name, *arguments):
        names.append(name)
        return read_records(name, *arguments)

    monkeypatch.setattr(sources, "read_records", noted_read)
    return names


@pytest.fixture
def file(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", ROWS)


def read(file, *words, task="learn2ask", length_check=None):
    return read_source(job_of(f"data.train={file}", *words, task=task), "data.train", length_check=length_check)


def test_a_file_that_comes_again_is_not_read_and_gives_the_same(file, folder, reads, capsys):
    def seen(*words):
        job = job_of(f"data.train={file}", "data.on_bad_row=skip", *words)
        source = read_source(job, "data.train", length_check=None)
        data = build_dataset(job, source)
        return (
            list(data.train),
            data.eval,
            data.layout_digest,
            source.rows_digest,
            source.skipped_count,
            capsys.readouterr().err,
        )

    write_lines(file, [*ROWS[:5], {"messages": ""}, *ROWS[5:]])
    first = seen()
    assert seen("steps=70", "output=elsewhere") == first
    assert "Skipped 1 of 21" in first[-1]
    assert len(reads) == 1
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_change_that_keeps_the_files_size_and_time_is_noticed(file):
    read(file)
    before = file.stat()
    file.write_text(file.read_text().replace("cough", "fever"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "fever 0" in str(read(file).items[0])


def test_a_file_that_changes_as_it_is_read_is_not_cached(file, monkeypatch):
    with monkeypatch.context() as patch:
        read_records = sources.read_records

        def read_after_a_change(*arguments):
            write_lines(file, ROWS[:3])
            return read_records(*arguments)

        patch.setattr(sources, "read_records", read_after_a_change)
        assert len(read(file).items) == 3
    assert len(read(write_lines(file, ROWS)).items) == len(ROWS)


def test_all_that_makes_a_prompt_longer_is_noticed(file, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    prompt = tmp_path / "prompt.txt"
    template = tmp_path / "template.jinja"
    words = f"models.policy.path={model}", f"prompts.policy={prompt}", "models.policy.max_model_len=1000"

    def refused(*more):
        with pytest.raises(UsageError, match="too long"):
            read(file, *words, *more, length_check=check_prompt_length)

    prompt.write_text("Ask.")
    template.write_text("{{ messages[-1].content }}")
    for more in ([], [f"models.policy.chat_template={template}"]):
        read(file, *words, *more, length_check=check_prompt_length)
    for word in ("data.max_prompt_tokens=5", "models.policy.sampling.max_tokens=995", "eval.sampling.max_tokens=995"):
        refused(word)
    template.write_text("{{ 'x ' * 2000 }}")
    refused(f"models.policy.chat_template={template}")
    prompt.write_text("x " * 2000)
    read(file, *words, length_check=None)
    refused()
    prompt.write_text("Ask.")
    shutil.copy(template, model / "chat_template.jinja")
    refused()


@pytest.mark.parametrize("declares", [False, True])
def test_a_users_own_checks_are_cached_only_by_the_inputs_that_they_declare(file, tmp_path, reads, declares):
    def note():
        return read(file, task=task).items[0].row["note"]

    name = f"cached_{declares}"
    task = tmp_path / "mine.py"
    task.write_text(TASK.format(name=name) + (DECLARED if declares else ""))
    (tmp_path / f"{name}_helper.py").write_text("SUFFIX = '!'")
    (tmp_path / "note.txt").write_text("a")
    assert note() == note() == "a!" and len(reads) == (1 if declares else 2)
    (tmp_path / "note.txt").write_text("b")
    assert note() == "b!"
    (tmp_path / f"{name}_helper.py").write_text("SUFFIX = '?!'")
    assert note() == "b?!"
    task.write_text(task.read_text().replace("+ SUFFIX", "* 2"))
    assert note() == "bb"


def test_a_users_task_with_no_checks_of_its_own_is_cached(file, reads):
    assert list(read(file, task=PLAIN_TASK).items) == list(read(file, task=PLAIN_TASK).items)
    assert len(reads) == 1


def test_a_reward_that_needs_another_column_is_noticed(file, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text("def score(completions, session_id): ...")
    read(file, f"reward={reward}:score", task="prompts")
    reward.write_text("def score(completions, session_id, id): ...")
    with pytest.raises(UsageError, match="needs id"):
        read(file, f"reward={reward}:score", task="prompts")


def test_a_change_of_the_problems_that_profiles_get_is_noticed(tmp_path):
    from raylrl.tasks.reflection.task import HERE

    for text in ("1 + 1?", "2 + 0?"):
        problems = write_lines(tmp_path / "problems.jsonl", [{"problem": text, "solution": "2"}])
        assert text in str(read(HERE / "users.jsonl", f"problems={problems}", task="reflection").items[0].row)


def test_rows_that_are_evaluated_on_are_left_out_after_that_set_changes(file, tmp_path):
    for count in (2, 5, 5):
        job = job_of(f"data.train={file}", f"data.eval={write_lines(tmp_path / 'eval.jsonl', ROWS[:count])}")
        data = build_dataset(job, *(read_source(job, key, length_check=None) for key in ("data.train", "data.eval")))
        assert [item.row["session_id"] for item in data.train] == list(range(count, len(ROWS)))


def test_other_code_or_packages_are_noticed(file, tmp_path, reads, monkeypatch):
    import raylrl

    read(file)
    (tmp_path / "site/parser-2.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    read(file)
    ours = tmp_path / "site/__init__.py"
    monkeypatch.setattr(raylrl, "__file__", str(ours))
    for code in ("a = 1", "a = 2", "a = 2"):
        ours.write_text(code)
        read(file)
    assert len(reads) == 4
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: 0)  # The files are newer than the process.
    assert read(file).cache_key is None and len(reads) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:10],
        lambda content: content[:-1],
        lambda content: content.replace(b"cough", b"fever"),
    ],
)
def test_a_damaged_entry_is_made_anew(file, folder, reads, damage):
    expected = list(read(file).items)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert list(read(file).items) == list(read(file).items) == expected
    assert len(reads) == 2


def test_another_users_entry_is_not_unpickled(file, reads, monkeypatch):
    read(file)
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    read(file)
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(file, folder):
    folder.parent.write_text("This is no folder.")
    assert len(read(file).items) == len(ROWS)


def test_a_disk_that_is_nearly_full_is_left_alone(file, folder, monkeypatch):
    usage = shutil.disk_usage(file)._replace(free=len(json.dumps(ROWS)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert len(read(file).items) == len(ROWS) and not list(folder.iterdir())


def test_the_least_recently_used_entries_and_old_leftovers_are_removed(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age_s, key in ((20, "a"), (10, "b")):
        cache.cached(key, lambda: "x" * 1000)
        os.utime(folder / key, (0, time.time() - age_s))
    (folder / ".c.123").touch()
    os.utime(folder / ".c.123", (0, 0))
    cache.cached("a", pytest.fail)
    cache.cached("c", lambda: "x" * 1000)
    cache.cached("too large", lambda: "x" * 3000)
    assert sorted(file.name for file in folder.iterdir()) == ["a", "c"]
