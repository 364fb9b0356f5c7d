from types import SimpleNamespace

import numpy as np
import pytest

from raylrl.errors import UsageError
from raylrl.report.progress import Progress
from raylrl.store.folder import json_line
from raylrl.training.evaluation import evaluate
from tests.support.local import job_of


async def test_a_tasks_figures_become_plain_numbers_or_are_refused_by_name():
    job = job_of()
    job.task.summarize = lambda results: {"share": np.float32(0.5)}
    assert '"eval/share": 0.5,' in json_line((await evaluate(job, SimpleNamespace(), [], Progress()))[0])
    job.task.summarize = lambda results: {"mood": "fine"}
    with pytest.raises(UsageError, match="mood='fine'; expected a number"):
        await evaluate(job, SimpleNamespace(), [], Progress())
