"""An engine's check after a sync, in bf16, with the learner and the engine in this process."""

import asyncio

import pytest
import torch

from raylrl.actors.transformers.engine import TransformersEngine
from raylrl.commands.selftest.tiny import EOS, random_groups, save, tiny_model
from raylrl.errors import SyncError
from raylrl.learner.worker import Learner
from raylrl.records import Batch
from raylrl.sync.messages import Delivery
from raylrl.sync.object_store import ObjectStoreTransport
from raylrl.sync.tensors import CHUNK, checksum
from tests.support.local import PLAIN_TASK, job_of
from tests.support.messages import naming

pytestmark = pytest.mark.usefixtures("process_group")
PROBE = list(range(10, 40))


@pytest.mark.parametrize("words", [[], ["learner.zero=3"], ["lora.rank=4"]], ids=["zero0", "zero3", "lora"])
async def test_one_missed_update_at_the_papers_rate_is_refused_by_name(tmp_path, words):
    words = f"path={save(tiny_model().bfloat16(), tmp_path)}", "dtype=bfloat16", *words
    settings = job_of(*(f"models.policy.{word}" for word in words), task=PLAIN_TASK).settings
    learner = Learner("policy", settings, [EOS], torch.device("cpu"))
    engine = TransformersEngine("policy", settings, True)
    await engine.start()

    async def send():
        buckets = learner.gather_buckets(learner.weight_layout(), this_worker_sends=True)
        stored = [asyncio.sleep(0, bucket.view(torch.uint8).numpy()) for bucket in buckets]
        await engine.receive(0, Delivery(ObjectStoreTransport.name, learner.weight_layout(), stored))

    await send()
    await engine.verify(learner.weight_probe(PROBE), None)
    learner.trainer.step(Batch("rl", random_groups(), lr=5e-7))
    with pytest.raises(SyncError, match=naming("not hold", "learner's", "model.", "more")):
        await engine.verify(learner.weight_probe(PROBE), None)
    await send()
    assert await engine.verify(learner.weight_probe(PROBE), None) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_checksum_sees_a_step_up_beside_a_step_down_anywhere(dtype):
    weights = torch.randn(CHUNK + 9).to(dtype)
    found = {checksum(weights), checksum(weights.clone())}
    for up, down in ((0, 2), (2, 0), (3, -1), (0, CHUNK)):
        bits = weights.clone().view(torch.int16)
        bits[up] += 1
        bits[down] -= 1
        found.add(checksum(bits.view(dtype)))
    assert len(found) == 5
