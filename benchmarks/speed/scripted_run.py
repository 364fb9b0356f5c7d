"""The `raylrl` command with scripted engines and a scripted learner. All that lies between them is real."""

import sys
from dataclasses import replace
from unittest.mock import patch

import ray

from benchmarks.speed.scripted_roles import ScriptedWorker
from raylrl.commands import cli
from raylrl.learner.group import LearnerGroup
from raylrl.rollout.model_pools import ModelPools


class ScriptedPools(ModelPools):
    def service(self, name):
        return replace(super().service(name), import_path="benchmarks.speed.scripted_roles:ScriptedEngine")


def fit(group):
    worker = ScriptedWorker.options(max_concurrency=2).remote()  # The second thread answers health checks.
    try:
        ray.get(worker.serve.remote(group._mailbox))
    finally:
        group._fit.set_result(None)


if __name__ == "__main__":
    with patch("raylrl.training.restarts.ModelPools", ScriptedPools), patch.object(LearnerGroup, "_run_fit", fit):
        sys.exit(cli.main())
