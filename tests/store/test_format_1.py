"""format-1/ is a run as the first release stored it, with its paths made relative. Never write it anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raylrl.rows.dataset import build_dataset
from raylrl.rows.sources import read_sources
from tests.support.checkpoints import checkpointer_of, run_of
from tests.support.learner import relative_error, trainer_of, weights_of
from tests.support.local import PLAIN_TASK, job_of
from tests.support.messages import lines_naming

LAST = Path("run/checkpoints/step-000002")
WORDS = "algo=ppo", "kl.coef=0.1", "models.policy.learner.zero=1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.arange(20)[None]).logits


def stored(kind):
    """By the manual's description alone."""
    saved = json.loads((LAST / "checkpoint.json").read_text())["models"]["policy"]
    tensors = {name: torch.full(shape, torch.nan) for name, shape in saved["shapes"].items()}
    for part in (saved_part for saved_part in saved["parts"] if saved_part["kind"] == kind):
        for name, values in load_file(LAST / "policy" / part["file"]).items():
            if name in tensors:
                tensors[name].view(-1).narrow(0, *part["spans"][name]).copy_(values)
    return tensors


@pytest.mark.parametrize("words", [[], ["step=2"], ["step=last", "output=elsewhere"]])
def test_plain_transformers_gives_the_trained_logits_from_an_export(raylrl, words):
    result = raylrl("export", "run", *words)
    assert result.status == 0
    assert torch.equal(logits(result.out.strip()), logits("run/final/policy"))
    assert not torch.allclose(logits("model"), logits("run/final/policy"), atol=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a run"),
        (["model"], "holds no checkpoint"),
        (["run", "step=7"], ": 0, 2, best, last"),
        (["run", "stpe=2"], "Did you mean step?"),
        (["run", "output=run/final"], "already exists"),
    ],
)
def test_an_export_that_cannot_be_made_says_why(raylrl, words, message):
    result = raylrl("export", *words)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize(("name", "words"), [("", []), ("../model", ["output=run"])])
def test_an_export_refuses_a_policy_whose_name_is_no_folder_name(raylrl, name, words):
    checkpoint = json.loads((LAST / "checkpoint.json").read_text())
    checkpoint["policies"] = [name]
    for models in (checkpoint["models"], checkpoint["settings"]["models"]):
        models[name] = models.pop("policy")
    checkpoint["models"][name]["parts"] = []  # Otherwise the checkpoint is refused for its missing files.
    (LAST / "checkpoint.json").write_text(json.dumps(checkpoint))

    result = raylrl("export", "run", *words)

    assert result.status == 2 and "cannot be the name of a policy" in result.err


def test_a_later_format_asks_for_a_later_release(raylrl):
    (LAST / "checkpoint.json").write_text('{"format": 99}')
    assert lines_naming(raylrl("export", "run").err, "format 99", "newer raylrl")


def test_it_resumes_with_the_rows_that_it_held_out():
    job = job_of("config=run/config.yaml", "steps=3", task=PLAIN_TASK)
    sources = read_sources(job)
    state = run_of(job, sources).state
    data = build_dataset(job, *sources, layout_digest=state.layout).resumed(state, job.settings)
    held_out_then = ["rows.jsonl:4", "rows.jsonl:5"]
    assert [item.id for item in data.eval] == held_out_then
    assert [item.id for item in build_dataset(job, *sources).eval] != held_out_then


@pytest.mark.usefixtures("process_group")
async def test_it_resumes_with_its_state_its_logs_its_weights_and_its_moments():
    job = job_of("config=run/config.yaml", "steps=3", task=PLAIN_TASK)
    run = run_of(job, read_sources(job))
    trainer = trainer_of("model", *WORDS)
    logs = {file: file.read_bytes() for file in Path("run").rglob("*.jsonl")}
    spent = run.lock.acquire()
    run.roll_back()
    await checkpointer_of(run, {"policy": trainer}).restore("policy")

    state = run.state
    assert (state.stage, state.step, state.rows_trained, state.kl_coefs) == ("step", 2, 4, {"policy": 0.1})
    assert logs == {file: file.read_bytes() for file in Path("run").rglob("*.jsonl")}
    assert spent.hours > 0
    assert relative_error(weights_of(trainer), stored("weights")) == 0
    assert relative_error(stored("reference"), load_file("model/model.safetensors")) == 0
    for kind in ("exp_avg", "exp_avg_sq"):
        moments = {
            fragment.name: fragment.view_in(trainer.model.adam_state(fragment)[kind]).values
            for fragment in trainer.model.fragments()
        }
        assert all(torch.equal(moments[name], tensor.flatten()) for name, tensor in stored(kind).items())


def test_it_goes_on_training_any_routers():
    assert job_of("config=run/config.yaml", task=PLAIN_TASK).settings.models["policy"].train_routers
    assert not job_of("config=run/config.yaml", "output=new", task=PLAIN_TASK).settings.models["policy"].train_routers


def test_it_goes_on_reading_a_tables_numbers_as_numbers():
    assert job_of("config=run/config.yaml", task=PLAIN_TASK).settings.data.typed_cells
    assert not job_of("config=run/config.yaml", "output=new", task=PLAIN_TASK).settings.data.typed_cells
