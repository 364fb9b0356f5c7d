from dataclasses import replace

import pytest

from benchmarks.speed.published_steps import PUBLISHED, estimate, table
from tests.sizing.shapes import write_folders
from tests.support.processes import ROOT

# On 8 GPUs, the plan has to offload this job's optimiser.
OFFLOADED = next(job for job in PUBLISHED if job.title == "Qwen3-30B-A3B, 8 GPUs, RL trainer, all weights")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("shapes"))


@pytest.mark.parametrize("published", [job for job in PUBLISHED if job != OFFLOADED], ids=lambda job: job.title)
def test_an_estimate_is_within_a_factor_of_two_of_the_published_step(folders, published):
    step = estimate(published, folders)
    assert published.seconds / 2 <= step.likely_s <= published.seconds * 2
    assert step.least_s <= published.seconds <= step.most_s


def test_the_job_that_differs_does_so_by_its_offload(folders):
    assert estimate(OFFLOADED, folders).likely_s > 2 * OFFLOADED.seconds
    roomy = "/gpu_memory_gb=160", "learner.accelerator=H100", "learner.offload=false"
    step = estimate(replace(OFFLOADED, words=(*OFFLOADED.words, *roomy)), folders)
    assert OFFLOADED.seconds / 2 <= step.likely_s <= OFFLOADED.seconds * 2


def test_the_manual_has_todays_table(folders):
    manual = (ROOT / "docs" / "memory.md").read_text()
    assert "\n".join(table(folders)) in manual, "Paste in what `python -m benchmarks.published_steps` prints."
