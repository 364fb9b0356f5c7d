from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from raylrl.commands.selftest.tiny import random_groups
from raylrl.records import Batch
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.messages import lines_naming

pytestmark = pytest.mark.usefixtures("process_group")
LEARNER = "models.policy.learner"


def stepped(trainer):
    """Three steps, whose packs differ in length and in shape."""
    trainer.reset_optimizer_and_reference()
    metrics = [trainer.step(Batch("rl", random_groups(seed=seed), lr=0)) for seed in range(3)]
    return gradients_seen(trainer), metrics[-1]


@pytest.mark.parametrize(
    "words",
    [
        [],
        [f"{LEARNER}.zero=2", f"{LEARNER}.gradient_checkpointing=true", "models.policy.lora.rank=4"],
        [f"{LEARNER}.zero=3", f"{LEARNER}.tiled_mlp=true"],
    ],
)
@torch._dynamo.config.patch(error_on_recompile=True)  # So all layers share their graphs too.
def test_compiled_layers_give_the_same_gradient_and_compile_only_once(llama, words):
    torch._dynamo.reset()
    words = [*words, *SHOW_GRADIENTS, f"{LEARNER}.micro_batch_tokens=40", "kl.coef=0.1"]
    trainer = trainer_of(llama, *words)
    backend = CompileCounterWithBackend("aot_eager")
    trainer.model.compile_layers(partial(torch.compile, backend=backend, dynamic=True))
    graphs = backend.frame_count
    gradients, metrics = stepped(trainer)
    assert not trainer.model.module.notes and 0 < graphs == backend.frame_count
    assert relative_error(gradients, stepped(trainer_of(llama, *words))[0]) < 1e-5
    assert metrics["kl"] == 0


def wrong_output(forward):
    return lambda *arguments, **options: 1.2 * forward(*arguments, **options)


def wrong_gradient(forward):
    return lambda hidden, **options: forward(2 * hidden - hidden.detach(), **options)


@pytest.mark.parametrize("compiler", [wrong_output, wrong_gradient, lambda forward: None])
def test_wrong_or_failing_compiled_layers_are_refused(llama, compiler):
    trainer = trainer_of(llama, *SHOW_GRADIENTS)
    trainer.model.compile_layers(compiler)
    assert lines_naming(trainer.model.module.notes[0], "compiled", "layers", "failed")
    assert relative_error(stepped(trainer)[0], stepped(trainer_of(llama, *SHOW_GRADIENTS))[0]) == 0
