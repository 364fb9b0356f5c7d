"""A stored setting comes back as it was given. Its type says whether it is a path or a secret."""

import pytest
import yaml

import raylrl as library
from raylrl.errors import UsageError
from raylrl.store.changes import check_resume_changes
from raylrl.store.checkpoints import Checkpoint, RunState
from raylrl.store.inputs import input_digests
from tests.support.local import PLAIN_TASK
from tests.support.stored import edit_json, job_from, stored

PROSE = [
    "Use only +, -, *, /.",
    "See https://example.com/faq?id=3 first.",
    "https://example.com/faq?id=3",
    "notes.txt",
    "***",
    "Compare ./notes.txt, notes.txt and *.txt",
]
OWN_TASK = f"""from pathlib import Path
from pydantic import SecretStr
from raylrl import CommaList, Place, Section, Settings

class Tool(Section):
    pass_phrase: SecretStr | None = None
    manual: Path | None = None

class OwnSettings(Settings):
    hint: str = ""
    grader: str = ""
    corpus: Path | None = None
    tables: CommaList[Place] = []
    helpers: list[Tool] = []
    api_key: str | None = None
    database: str = ""
    headers: dict[str, str] = {{}}
    secret: int = 0

    def named_functions(self):
        return {{self.grader: "grader"}} if self.grader else {{}}

{PLAIN_TASK.read_text()}
    settings_type = OwnSettings
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("notes.txt", "a.csv", "b.csv"):
        (folder / name).write_text("Judge it.")
    (folder / "code.py").write_text("def f(completions):\n    return []\n")
    (folder / "own.py").write_text(OWN_TASK)
    monkeypatch.chdir(folder)
    return folder


def texts_of(run):
    return (run / "run.json").read_text() + (run / "config.yaml").read_text()


@pytest.mark.parametrize("text", PROSE)
def test_prose_is_stored_and_forked_as_it_is(project, tmp_path, monkeypatch, text):
    keys = "system_prompt", "hint", "data.train.a.system_prompt"
    variable = f"models.policy.chat_template_kwargs={{image_token: ['{text}']}}"
    run = stored(
        tmp_path / "run", "task=own.py", "data.train.a.path=a.csv", variable, *(f"{key}={text}" for key in keys)
    )
    monkeypatch.chdir(tmp_path)
    forked = job_from(f"start_from={run}").settings.model_dump()
    for settings in (library.load_run(run).settings, forked):
        assert settings["system_prompt"] == settings["hint"] == settings["data"]["train"]["a"]["system_prompt"] == text
        assert settings["models"]["policy"]["chat_template_kwargs"] == {"image_token": [text]}


def test_paths_are_found_from_another_folder(project, tmp_path, monkeypatch):
    words = "corpus=notes.txt", "tables=a.csv, b.csv", "helpers=[{manual: notes.txt}]", "grader=code.py:f"
    run = stored(tmp_path / "run", "task=own.py", "data.train=[a.csv,b.*]", "data.eval=someone/rows", *words)
    monkeypatch.chdir(tmp_path)
    settings = job_from(f"start_from={run}").settings
    assert settings.corpus == settings.helpers[0].manual == project / "notes.txt"
    assert settings.tables == [f"{project}/a.csv", f"{project}/b.csv"]
    assert settings.grader == f"{project}/code.py:f"
    assert settings.data.train["b"].path == f"{project}/b.*"
    assert settings.data.eval == "someone/rows"


def test_a_resume_from_another_folder_finds_its_code_and_notices_other_prose(project, tmp_path, monkeypatch):
    (project / "scorer").mkdir()
    words = "reward=code.py:f,model:./scorer", "data.train.a.path=a.csv", "data.train.a.task=own.py"
    first = job_from("task=prompts", *words, "system_prompt=Be kind about src/a.py: it is new")
    run = stored(tmp_path / "run", *first.command_line_words)
    settings = first.settings.model_dump(mode="json")
    inputs = input_digests(first, {})
    checkpoint = Checkpoint(state=RunState(), settings=settings, inputs=inputs, policies=[], models={})
    monkeypatch.chdir(tmp_path)

    def changes(*more):
        job = job_from(f"output={run}", *more)
        return check_resume_changes(checkpoint, job.settings.model_dump(mode="json"), input_digests(job, {}))

    assert changes() == []
    with pytest.raises(UsageError, match="system_prompt was Be kind"):
        changes("system_prompt=Be rude about src/a.py: it is new")


@pytest.mark.parametrize(
    "word",
    [
        "models.judge.extra_body.sources=[{auth: {api_key: hunter2}}]",
        "models.judge.extra_body.sources=[{authentication: {type: api_key, key: hunter2}}]",
        "api_key=hunter2",
        "helpers=[{pass_phrase: hunter2}]",
        "headers={Authorization: Bearer hunter2}",
        "database=postgresql://me:hunter2@host/rows",
        "database=https://host/search?page=2&apikey=hunter2",
    ],
)
def test_a_secret_is_not_stored_and_its_mask_is_never_used(project, tmp_path, word):
    run = stored(tmp_path / "run", "task=own.py", word)
    assert "hunter2" not in texts_of(run)
    for words in ([f"start_from={run}"], [f"config={run}/config.yaml", "output=new"]):
        with pytest.raises(UsageError, match=rf"^{word.partition('=')[0]}\S* holds a secret"):
            job_from(*words)
        assert job_from(*words, word).settings.task == "own.py"


def test_the_task_of_a_source_says_which_of_its_settings_are_secrets(project, tmp_path):
    source = "data.train.a={path: a.csv, task: own.py, helpers: [{pass_phrase: hunter2}]}"
    assert "hunter2" not in texts_of(stored(tmp_path / "run", "task=prompts", source))


def test_a_number_or_a_name_is_no_secret(project, tmp_path):
    run = stored(tmp_path / "run", "task=own.py", "secret=7", "data.train.token=a.csv", "data.columns.password=word")
    settings = job_from(f"output={run}").settings
    assert (settings.secret, settings.data.columns, settings.api_key) == (7, {"password": "word"}, None)
    assert settings.data.train["token"].path == "a.csv"


def test_prose_that_an_earlier_release_masked_is_asked_for_and_then_resumes(tmp_path):
    whole = "See https://example.com/faq?id=3 first."
    masked = "See https://example.com/faq?id=*** first."
    run = stored(tmp_path / "run", "task=gsm8k", f"system_prompt={masked}")
    edit_json(run / "run.json", lambda content: content.pop("masked_by_type"))
    for words in ([f"output={run}"], [f"config={run}/config.yaml", "output=new"]):
        with pytest.raises(UsageError, match=r"system_prompt was stored with \*\*\*"):
            job_from(*words)
    settings = yaml.safe_load((run / "config.yaml").read_text())
    checkpoint = Checkpoint(state=RunState(), settings=settings, inputs={}, policies=[], models={})
    job = job_from(f"output={run}", f"system_prompt={whole}")
    assert check_resume_changes(checkpoint, job.settings.model_dump(mode="json"), {}) == []
    with pytest.raises(UsageError, match="system_prompt was"):
        check_resume_changes(checkpoint, settings | {"system_prompt": whole.replace("first", "last")}, {})
