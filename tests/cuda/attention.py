"""What the tests call on the stand-in to try the fused attention kernels alone."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.utils import counters

from raylrl.learner.attention import fused_attention, kernel_fault, tree_attention
from raylrl.learner.packing import pack_examples
from tests.cuda.learner import DEVICE, random_batch


def faults_of(layers):
    """What the learner's start-up check says of each kind of layer."""
    return [kernel_fault(fused_attention, layer, DEVICE, torch.bfloat16) for layer in layers]


def graphs_for(layer, batches):
    """How many graphs torch compiles to attend over each batch as one pack, with gradients and without."""
    for seed, shape in enumerate(batches):
        tree = pack_examples(random_batch(*shape, seed).examples).to(DEVICE)
        for needs_gradient in (True, False):
            attend(layer, tree, needs_gradient)
    return counters["stats"]["unique_graphs"]


def attend_in_another_thread(layers):
    """As gradient checkpointing does on a GPU. Returns how many graphs torch has compiled."""
    tree = pack_examples(random_batch(2, 2, 200, 100, seed=0).examples).to(DEVICE)
    with ThreadPoolExecutor(1) as thread:
        for layer in layers:
            thread.submit(attend, layer, tree, needs_gradient=False).result()
    return counters["stats"]["unique_graphs"]


def attend(layer, tree, needs_gradient):
    inputs = []
    for heads in (layer.heads, layer.key_heads, layer.key_heads):
        shape = (1, len(tree.input_ids), heads, layer.head_dim)
        tensor = torch.empty(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=needs_gradient)
        inputs.append(tensor.transpose(1, 2))
    options = {"sliding_window": layer.window, "softcap": layer.softcap}
    if layer.has_sinks:
        options["s_aux"] = torch.empty(layer.heads, device=DEVICE, dtype=torch.bfloat16)
    with torch.set_grad_enabled(needs_gradient):
        output, _ = tree_attention(None, *inputs, None, tree=tree, kernel=fused_attention, **options)
    if needs_gradient:
        output.sum().backward()
