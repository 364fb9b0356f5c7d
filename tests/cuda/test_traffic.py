"""What a 7B learner's first of eight workers hands to NCCL in a step."""

import pytest

from raylrl.sizing.roles import sized_roles_of_run
from raylrl.sizing.traffic import learner_traffic_bytes
from tests.cuda.learner import try_learner
from tests.cuda.stand_in.machine import H100
from tests.sizing.shapes import one_policy

WORDS = "learner={workers: 8, micro_batch_tokens: 2048, gradient_checkpointing: true, compile: false}", "/kl.coef=0.01"


# Bytes for each parameter. ZeRO 0 and 1 reduce fp32 gradients once. ZeRO 2 and 3 reduce bf16 ones for each micro-batch.
# ZeRO 1 and 2 then gather the new weights, and ZeRO 3 gathers them for the reference's pass and for its own two.
@pytest.mark.parametrize(
    ("stage", "lora_rank", "for_a_step", "for_a_micro_batch"), [(0, 16, 4, 0), (1, 0, 6, 0), (2, 0, 2, 2), (3, 0, 0, 8)]
)
def test_it_is_what_the_plan_counts(machine_with, models, stage, lora_rank, for_a_step, for_a_micro_batch):
    folder = models.changed("7B", num_hidden_layers=14)  # At ZeRO 1, all 28 layers would overfill the card.
    job = one_policy(folder, *WORDS, f"learner.zero={stage}", f"lora.rank={lora_rank}")
    role = sized_roles_of_run(job)[0]
    trial = machine_with(H100).call(try_learner, job.settings, [(16, 4, 1000, 500)] * 2)

    micro_batches = trial.micro_batches[-1]
    sent_bytes = trial.collective_bytes[-1]
    assert micro_batches > 1
    assert sent_bytes / role.shape.trained_parameters == pytest.approx(
        for_a_step + micro_batches * for_a_micro_batch, rel=0.1
    )
    assert sent_bytes == pytest.approx(learner_traffic_bytes(role, micro_batches), rel=0.1)
    assert trial.overlaps_reduction == (stage > 1)
