"""The head's passes over its logits, fused by torch.compile, and the check that they are still right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raylrl.errors import first_line
from raylrl.learner.attention import mismatch
from raylrl.learner.compiling import Compiler, compiled
from raylrl.learner.head import ChunkedHead, differentiate, entropies_of, summarize
from raylrl.learner.packing import pack
from raylrl.models.logits import sampling_logits
from raylrl.records import Example

ROWS, VOCABULARY, WIDTH, STOP = 37, 384, 64, 5


def compile_head(
    head: ChunkedHead, device: torch.device, dtype: torch.dtype, compiler: Compiler | None = None
) -> str | None:
    """Leaves `head` as it is, and returns why, unless the compiled passes agree with a plain log-softmax."""
    compiler, generator = compiler or compiled, torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(shape, generator=generator).to(device) for shape in [(ROWS, WIDTH), (VOCABULARY, WIDTH), (2, ROWS)]
    )
    candidate = ChunkedHead(nn.Parameter((weight / 4).to(dtype)), [STOP], softcap=head.softcap and 3.0)
    candidate.weight.data[STOP] = hidden[:2].sum(0)  # Likely enough for its mask to matter.
    inputs: list[Any] = [hidden.to(dtype).requires_grad_(), candidate.weight]
    tree = pack([Example(STOP + 9 * np.arange(ROWS + 1), 1, temperature=0.7, min_tokens=ROWS // 2)]).to(device)

    def outcome(logprobs: Tensor, entropies: Tensor) -> list[Tensor]:
        plain, with_bonus = logprobs @ upstream[0], logprobs @ upstream[0] + entropies @ upstream[1]
        gradients = [torch.autograd.grad(it, inputs, retain_graph=True) for it in (plain, with_bonus)]
        return [logprobs, entropies, *gradients[0], *gradients[1]]

    logits = inputs[0].float() @ inputs[1].float().T
    if candidate.softcap:
        logits = candidate.softcap * (logits / candidate.softcap).tanh()
    whole = sampling_logits(logits, tree.temperatures, tree.cannot_stop, [STOP]).log_softmax(-1)
    expected = outcome(whole.gather(1, tree.targets[:, None])[:, 0], entropies_of(whole))
    try:
        candidate.summarize, candidate.differentiate = compiler(summarize), compiler(differentiate)
        fault = mismatch(outcome(*candidate(inputs[0], tree)), expected)
    except Exception as error:  # A machine without a compiler fails in many ways.
        fault = first_line(error)
    if not fault:
        head.summarize, head.differentiate = candidate.summarize, candidate.differentiate
    return fault
