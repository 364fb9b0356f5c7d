"""Fuses the element-wise work of a model's layers with torch.compile, and checks that each layer is still right.

Modules of one kind share a compiled graph, in which the number of tokens is a variable. raylrl's attention function
stays uncompiled, because it is registered with `torch.compiler.disable`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raylrl.errors import first_line
from raylrl.learner.attention import describe_mismatch
from raylrl.learner.compiling import Compiler, compile_for_any_size


def compile_modules(
    modules: list[nn.Module], forward_pass: Callable[[], object], compiler: Compiler | None = None
) -> str | None:
    """Compiles all `modules` and returns None. If any fails its check, leaves all uncompiled and returns why.

    `forward_pass` runs the whole model once. As that pass reaches a module, the module's compiled and plain
    (uncompiled) versions are compared on its real input.
    """
    if compiler is None:
        compiler = compile_for_any_size
    faults: list[str] = []
    compiled_forwards = {module: _CompiledForward(module, compiler) for module in modules}
    for module, compiled_forward in compiled_forwards.items():
        module.forward = partial(compiled_forward.check, faults)
    with torch.no_grad():
        forward_pass()
    for module, compiled_forward in compiled_forwards.items():
        module.forward = compiled_forward.plain if faults else compiled_forward
    return faults[0] if faults else None


class _CompiledForward:
    """Takes the place of one module's `forward` method. `plain` is the method that it replaces."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        self.plain = module.forward
        self._compiled = compiler(module.forward)
        self._trained_weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._dropouts = [inner for inner in module.modules() if isinstance(inner, nn.Dropout)]

    def __call__(self, hidden: Tensor, *others: Any, **options: Any) -> Any:
        # For a dimension of size 1 (such as a single token), or for dropout, torch would compile another graph, which
        # nothing has checked.
        has_dimension_of_one = 1 in hidden.shape[1:3]  # The tokens, and for a norm of each head also the heads.
        if has_dimension_of_one or any(dropout.p for dropout in self._dropouts):
            return self.plain(hidden, *others, **options)

        # Gradients are turned on even if the caller needs none, so that every pass runs the same compiled graph. A
        # second graph would round differently, and the old, present and reference log-probs would then differ even
        # before any update.
        needs_gradient = torch.is_grad_enabled()
        with torch.enable_grad():
            if not hidden.requires_grad:
                hidden = _as_leaf(hidden)
            output = self._compiled(hidden, *others, **options)
        if needs_gradient:
            return output
        return tree_map_only(Tensor, Tensor.detach, output)  # The output may be a tensor, or a tuple that holds some.

    def check(self, faults: list[str], hidden: Tensor, *others: Any, **options: Any) -> Any:
        """Returns the plain output. Adds to `faults` if the compiled output or gradients differ beyond rounding."""
        if not faults:  # One fault decides for all modules, so the rest are not compiled.
            try:
                actual = self._output_and_gradients(self, hidden, others, options)
                expected = self._output_and_gradients(self.plain, hidden, others, options)
                fault = describe_mismatch(actual, expected)
                del actual, expected  # They would otherwise take up memory during the plain pass below.
            except Exception as error:  # A machine without a compiler fails in many ways.
                fault = first_line(error)
            if fault:
                faults.append(fault)
        return self.plain(hidden, *others, **options)

    @torch.enable_grad()
    def _output_and_gradients(
        self, forward: Callable[..., Any], hidden: Tensor, others: tuple[Any, ...], options: dict[str, Any]
    ) -> list[Tensor]:
        """Returns the output of `forward`, the input's gradient, and any trained weights' gradients as one vector."""
        hidden = _as_leaf(hidden)
        output = tree_leaves(forward(hidden, *others, **options))[0]  # Of a tuple, this takes the hidden states.
        generator = torch.Generator(output.device).manual_seed(0)
        output_grad = torch.empty_like(output).normal_(generator=generator)
        input_grad, *weight_grads = torch.autograd.grad(
            output, [hidden, *self._trained_weights], output_grad, materialize_grads=True
        )
        results = [output, input_grad]
        if weight_grads:
            results.append(torch.cat([gradient.flatten() for gradient in weight_grads]))
        return results


def _as_leaf(hidden: Tensor) -> Tensor:
    """Returns the same values as the start of a new autograd graph."""
    return hidden.detach().requires_grad_()
