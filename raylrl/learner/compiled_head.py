"""Compiles the two passes that the chunked output head makes over its logits, and checks that they are still right.

The head computes the logits for one *chunk* of the vocabulary at a time. Its forward pass calls `summarize_chunk` on
each chunk, and its backward pass calls `chunk_gradient`.

The check builds a small random head, and compares its compiled passes with a plain log-softmax. A `Pack` is the head's
input: it has the *targets*, which are the tokens whose log-probs are wanted, and the settings they were sampled with.
Its `cannot_stop` is True for each target at which `min_tokens` banned the stop tokens.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raylrl.errors import first_line
from raylrl.learner.attention import describe_mismatch
from raylrl.learner.compiling import Compiler, compile_for_any_size
from raylrl.learner.head import ChunkedHead, chunk_gradient, entropies_of, summarize_chunk
from raylrl.learner.packing import Pack, pack_examples
from raylrl.models.logits import sampling_logits
from raylrl.records import Example

TRIAL_ROWS = 37
TRIAL_VOCABULARY = 384
TRIAL_WIDTH = 64
TRIAL_STOP_ID = 5
TRIAL_SOFTCAP = 3.0
TRIAL_TEMPERATURE = 0.7


def compile_head(
    head: ChunkedHead, device: torch.device, dtype: torch.dtype, compiler: Compiler | None = None
) -> str | None:
    """Compiles the passes of `head` and returns None. If they fail their check, returns why, and changes nothing."""
    if compiler is None:
        compiler = compile_for_any_size
    generator = torch.Generator().manual_seed(0)
    fp32_hidden = torch.randn(TRIAL_ROWS, TRIAL_WIDTH, generator=generator).to(device)
    fp32_weight = torch.randn(TRIAL_VOCABULARY, TRIAL_WIDTH, generator=generator).to(device)
    # These are the random coefficients of a made-up loss.
    logprob_weights, entropy_weights = torch.randn(2, TRIAL_ROWS, generator=generator).to(device)

    # The division narrows the spread of the logits.
    weight = nn.Parameter((fp32_weight / 4).to(dtype))
    # This makes the stop token likely in the first two rows, where it is banned, so that the ban matters.
    weight.data[TRIAL_STOP_ID] = fp32_hidden[:2].sum(0)
    trial_head = ChunkedHead(weight, [TRIAL_STOP_ID], softcap=TRIAL_SOFTCAP if head.softcap else None)
    hidden = fp32_hidden.to(dtype).requires_grad_()
    trial_pack = _trial_pack().to(device)

    def outputs_and_gradients(logprobs: Tensor, entropies: Tensor) -> list[Tensor]:
        """Returns the outputs, and the gradients of a loss without an entropy bonus and of a loss with that bonus.

        The head's backward pass has a branch for each of those two cases.
        """
        inputs: list[Any] = [hidden, weight]
        loss_without_bonus = logprobs @ logprob_weights
        loss_with_bonus = logprobs @ logprob_weights + entropies @ entropy_weights
        results = [logprobs, entropies]
        for loss in (loss_without_bonus, loss_with_bonus):
            results += torch.autograd.grad(loss, inputs, retain_graph=True)
        return results

    expected = outputs_and_gradients(*_plain_logprobs_and_entropies(trial_head, hidden, trial_pack))
    try:
        trial_head.summarize_chunk = compiler(summarize_chunk)
        trial_head.chunk_gradient = compiler(chunk_gradient)
        actual = outputs_and_gradients(*trial_head(hidden, trial_pack))
        fault = describe_mismatch(actual, expected)  # This is None if they differ only by rounding.
    except Exception as error:  # A machine without a compiler fails in many ways.
        fault = first_line(error)
    if not fault:
        head.summarize_chunk = trial_head.summarize_chunk
        head.chunk_gradient = trial_head.chunk_gradient
    return fault


def _trial_pack() -> Pack:
    """Returns one sequence with `TRIAL_ROWS` targets. `min_tokens` bans the stop token for the first half."""
    ids = TRIAL_STOP_ID + 9 * np.arange(TRIAL_ROWS + 1)  # Steps of 9 spread the ids over most of the vocabulary.
    return pack_examples([Example(ids, prompt_length=1, temperature=TRIAL_TEMPERATURE, min_tokens=TRIAL_ROWS // 2)])


def _plain_logprobs_and_entropies(head: ChunkedHead, hidden: Tensor, trial_pack: Pack) -> tuple[Tensor, Tensor]:
    """Returns what `head` should return, computed from all the logits at once."""
    logits = hidden.float() @ head.weight.float().T
    if head.softcap:
        logits = head.softcap * (logits / head.softcap).tanh()
    logits = sampling_logits(logits, trial_pack.temperatures, trial_pack.cannot_stop, head.stop_ids)
    all_logprobs = logits.log_softmax(-1)
    return all_logprobs.gather(1, trial_pack.targets[:, None])[:, 0], entropies_of(all_logprobs)
