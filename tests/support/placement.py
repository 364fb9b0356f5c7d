"""A job's real placement, with roles that load no model and only say where they are."""

import os
from dataclasses import replace

import ray

from raylrl.learner.group import LearnerGroup
from raylrl.learner.ray_train import LearnerJob
from raylrl.rollout.model_pools import ModelPools


class Whereabouts:
    async def start(self, *arguments):
        pass

    sleep = wake = start

    async def where(self):
        return where()


def where():
    context = ray.get_runtime_context()
    return {
        "node": context.get_node_id(),
        "gpus": context.get_accelerator_ids()["GPU"],
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "group": context.get_placement_group_id(),
    }


class EmptyPools(ModelPools):
    def replica_recipe(self, name):
        return replace(super().replica_recipe(name), import_path="tests.support.placement:Whereabouts", arguments=())


class EmptyJob(LearnerJob):
    """Ray Train's own placement, without the NCCL group that logical GPUs could not form."""

    def _trainer(self, storage):
        from ray.train import RunConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        mailbox = self.mailbox

        def loop():
            context = ray.get_runtime_context()
            ray.get(mailbox.register.remote(context.current_actor, context.get_node_id()))
            while (
                ray.get(mailbox.answer_and_wait_for_command.remote(ray.train.get_context().get_world_rank(), []))[0]
                != "stop"
            ):
                pass

        scaling_config = self._scaling_config()
        return DataParallelTrainer(loop, scaling_config=scaling_config, run_config=RunConfig(storage_path=storage))


class EmptyLearner(LearnerGroup):
    def _job(self):
        return EmptyJob(**vars(super()._job()))

    async def where(self):
        workers = await self._mailbox.registered_workers.remote()
        return [await worker.__ray_call__.remote(lambda _: where()) for worker in workers]
