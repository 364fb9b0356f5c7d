import pytest
import torch

from raylrl.commands.selftest.tiny import EOS, random_groups
from raylrl.errors import RunError
from raylrl.learner.worker import Learner
from raylrl.models.offload import tensors_reachable_from
from raylrl.records import Batch
from tests.support.learner import weights_of
from tests.support.local import PLAIN_TASK, job_of


def held_bytes(learner):
    """Less the weights that transformers has left in their mapped file, as it does only on a CPU."""
    storages = {
        storage.data_ptr(): storage for storage in map(torch.Tensor.untyped_storage, tensors_reachable_from(learner))
    }
    return sum(storage.nbytes() for storage in storages.values() if storage.resizable())


@pytest.mark.parametrize(("zero", "dtype"), [(0, "float32"), *((number, "bfloat16") for number in range(4))])
def test_a_learner_gives_up_its_memory_and_goes_on_as_if_it_had_not(llama, process_group, zero, dtype):
    words = [f"models.policy.{word}" for word in (f"path={llama}", f"dtype={dtype}", f"learner.zero={zero}")]
    words.append("models.policy.learner.deepspeed.zero_optimization.reduce_bucket_size=50000")
    settings = job_of(*words, "kl.coef=0.5", "sync.bucket_mb=0.03", task=PLAIN_TASK).settings
    ends = []
    for does_sleep in (False, True):
        learner = Learner("policy", settings, [EOS], torch.device("cpu"))
        learner.reset_optimizer_and_reference()
        for step in range(2):
            learner.trainer.step(Batch("rl", random_groups(seed=step), lr=1e-2))
            if does_sleep:
                awake = held_bytes(learner)
                sent = list(learner.gather_buckets(learner.weight_layout(), this_worker_sends=True))
                learner.perform("sleep", (True,))
                assert held_bytes(learner) < awake / 2
                assert all(
                    map(torch.equal, learner.gather_buckets(learner.weight_layout(), this_worker_sends=True), sent)
                )
                learner.perform("sleep", (False,))
                assert held_bytes(learner) < awake / 50
                for command in ("sequence_logprobs", "run_transport"):
                    with pytest.raises(RunError, match=f"asleep.*{command}"):
                        learner.perform(command, ())
                learner.perform("wake", ())
        ends.append(weights_of(learner.trainer))
    assert all(torch.equal(weight, ends[1][name]) for name, weight in ends[0].items())
