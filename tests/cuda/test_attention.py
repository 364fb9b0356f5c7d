import pytest

from raylrl.models.architecture import AttentionLayer
from tests.cuda.attention import attend_in_another_thread, faults_of, graphs_for
from tests.cuda.stand_in.machine import A100, H100, RTX_4090

GEMMA_2 = AttentionLayer(heads=8, key_heads=4, head_dim=256, softcap=50.0)
GEMMA_4 = AttentionLayer(heads=8, key_heads=2, head_dim=512)
GPT_OSS = AttentionLayer(heads=64, key_heads=8, head_dim=64, has_sinks=True)


@pytest.mark.parametrize("card", [RTX_4090, pytest.param(A100, marks=pytest.mark.long), H100], ids=str)
def test_a_soft_cap_and_large_heads_compile_within_the_cards_shared_memory(machine_with, card):
    assert machine_with(card).call(faults_of, [GEMMA_2, GEMMA_4]) == [None, None]


def test_packs_of_every_size_share_their_graphs(machine_with):
    """From a filler's single token to many blocks, with shared prompts and without."""
    batches = [(1, 1, 1, 1), (1, 1, 60, 40), (1, 4, 60, 10), (1, 8, 100, 10), (1, 1, 200, 100), (3, 4, 900, 500)]
    # One makes the mask, one attends with gradients, and one without.
    assert machine_with(H100).call(graphs_for, GPT_OSS, batches) == 3


def test_more_than_eight_kinds_of_layer_stay_fused_in_autograds_thread(machine_with):
    layers = [AttentionLayer(4, 2, head_dim, has_sinks=True) for head_dim in range(16, 88, 8)]
    assert machine_with(H100).call(attend_in_another_thread, layers) == 1 + len(layers)
