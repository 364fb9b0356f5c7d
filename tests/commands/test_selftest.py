import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext

import pytest

from raylrl.cluster.resources import total_gpus, training_run_resources
from raylrl.commands.arguments import load_job
from raylrl.commands.selftest import testbed, whole_run
from raylrl.commands.selftest.results import Results
from raylrl.errors import RunError
from raylrl.sizing.fitting import fit_to_gpus
from tests.support import planted_faults
from tests.support.messages import lines_naming
from tests.support.processes import ROOT


@pytest.mark.slow
def test_the_default_engines_checks_pass_a_broadcast_with_a_killed_engine_among_them(raylrl, cluster, tmp_path):
    assert raylrl("selftest", "only=transformers", f"output={tmp_path}/found.json").status == 0
    assert [check["status"] for check in json.loads((tmp_path / "found.json").read_text())["checks"]] == ["passed"] * 5


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_every_check_that_a_cpu_allows_passes_with_no_download_and_no_wandb(tmp_path):
    (tmp_path / "wandb.py").write_text("raise ModuleNotFoundError('wandb')")
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty"), "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "raylrl", "selftest"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "raylrl-selftest.json").read_text())
    assert [check["check"] for check in report["checks"] if check["status"] != "passed"] == ["compiled head"]
    checks_with_a_fault = set()
    for trial in planted_faults.TRIALS:
        checks_with_a_fault.update(trial.failing_checks)
    assert {check["check"] for check in report["checks"]} == checks_with_a_fault
    assert len(run.stdout.splitlines()) == len(report["checks"])
    assert report["versions"]["ray"]
    assert report["nodes"]


def test_every_planted_fault_still_has_its_line():
    for trial in planted_faults.TRIALS:
        for edit in trial.edits:
            assert (ROOT / "raylrl" / edit.file).read_text().count(edit.old) == 1, edit


async def test_a_mismatch_fails_one_check_and_a_broken_role_ends_its_group():
    async def mismatch(roles):
        return "failed", "off"

    async def broken(roles):
        raise OSError("gone")

    @asynccontextmanager
    async def never_up():
        raise RunError("no CUDA")
        yield

    results = Results()
    checks = {"a": mismatch, "b": broken, "c": None, "d": "no GPU"}
    await results.run_checks_with(nullcontext(), checks)
    await results.run_checks_with(never_up(), {"e": None})
    await results.run_checks_with(never_up(), {"f": "no vLLM"})
    details = {row.check: row.detail for row in results.rows}
    assert [row.check for row in results.rows] == ["a", "b", "c", "d", "e", "f"]
    assert [row.status for row in results.rows] == ["failed", "failed", "not run", "not run", "failed", "not run"]
    assert lines_naming(details.pop("c"), "roles ended", "b failed")
    assert details == {"a": "off", "b": "OSError('gone')", "d": "no GPU", "e": "no CUDA", "f": "no vLLM"}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("only=vlm", "Did you mean vllm?"),
        ("ouput=a", "Did you mean output?"),
        ("output=/", "a file"),
        ("gpus=some", "a count"),
    ],
)
def test_a_bad_word_is_named_before_anything_starts(raylrl, word, message):
    result = raylrl("selftest", word)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_its_learn2ask_run_fits_one_small_gpu(tmp_path, gpus, engine):
    bed = testbed.Testbed(tmp_path, gpus)
    bed.write_model()
    job = fit_to_gpus(load_job([*whole_run.words_for(bed, engine), f"gpus={gpus}", "gpu_memory_gb=15"], lambda: gpus))
    assert total_gpus(training_run_resources(job)) == pytest.approx(0.9)
    assert job.settings.models["judge"].engine == engine
