"""Fuses the element-wise work of a model's layers with torch.compile, and checks that each is still right.

Modules of one kind share a graph, in which the number of tokens is a variable. Attention stays outside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raylrl.errors import first_line
from raylrl.learner.attention import mismatch
from raylrl.learner.compiling import Compiler, compiled


def compile_modules(
    modules: list[nn.Module], forward_pass: Callable[[], object], compiler: Compiler | None = None
) -> str | None:
    """Compiles and checks each module as `forward_pass` reaches it. If one fails, all stay plain; returns why."""
    compiler, faults = compiler or compiled, list[str]()
    forwards = {it: _CompiledForward(it, compiler) for it in modules}
    for module, forward in forwards.items():
        module.forward = partial(forward.check, faults)
    with torch.no_grad():
        forward_pass()
    for module, forward in forwards.items():
        module.forward = forward.plain if faults else forward
    return faults[0] if faults else None


class _CompiledForward:
    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        self.plain, self._compiled = module.forward, compiler(module.forward)
        self._trained = [it for it in module.parameters() if it.requires_grad]
        self._dropouts = [it for it in module.modules() if isinstance(it, nn.Dropout)]

    def __call__(self, hidden: Tensor, *others: Any, **options: Any) -> Any:
        """A pass without gradients takes the graph that has them. One of its own would round differently, and the
        old, new and reference log-probs would then differ before any update.
        """
        if 1 in hidden.shape[1:3] or any(
            it.p for it in self._dropouts
        ):  # torch would compile another, unchecked graph.
            return self.plain(hidden, *others, **options)
        needs_gradient = torch.is_grad_enabled()
        with torch.enable_grad():
            output = self._compiled(hidden if hidden.requires_grad else _leaf(hidden), *others, **options)
        return output if needs_gradient else tree_map_only(Tensor, Tensor.detach, output)

    def check(self, faults: list[str], hidden: Tensor, *others: Any, **options: Any) -> Any:
        """Gives the plain output, and adds to `faults` if the compiled one or its gradients differ."""

        @torch.enable_grad()
        def outcome(forward: Callable[..., Any]) -> list[Tensor]:
            output = tree_leaves(forward(given := _leaf(hidden), *others, **options))[0]
            upstream = torch.empty_like(output).normal_(generator=torch.Generator(output.device).manual_seed(0))
            of_input, *of_weights = torch.autograd.grad(
                output, [given, *self._trained], upstream, materialize_grads=True
            )
            return [output, of_input, *([torch.cat([it.flatten() for it in of_weights])] if of_weights else [])]

        try:
            fault = None if faults else mismatch(outcome(self), outcome(self.plain))
        except Exception as error:  # A machine without a compiler fails in many ways.
            fault = first_line(error)
        faults += [fault] if fault else []
        return self.plain(hidden, *others, **options)


def _leaf(hidden: Tensor) -> Tensor:
    return hidden.detach().requires_grad_()
