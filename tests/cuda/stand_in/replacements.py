"""The Python code that cannot run as it is on the stand-in, and what runs in its place.

Each function is called when its module has been imported. Where it can, a replacement first lets the real code run on
the card, and only then swaps the zeros that this computed for a value that the caller can go on with.
"""

import os
import sys
import traceback
import warnings
from functools import wraps
from importlib.machinery import PathFinder
from pathlib import Path

import wrapt


def when_imported(module_name):
    """Returns a decorator, whose function is called with the module once that has been imported.

    A hook on a module that has moved would never be called, so this ends the process if there is no such module. It
    only looks for the file, as most processes import few of these modules.
    """
    package_name, *inner_names = module_name.split(".")
    package = PathFinder.find_spec(package_name)
    if package is not None:
        path = Path(package.submodule_search_locations[0], *inner_names)
        if path.with_suffix(".py").exists() or (path / "__init__.py").exists():
            return wrapt.when_imported(module_name)
    # Python would print any other exception from sitecustomize, and go on.
    raise SystemExit(f"The stand-in has a hook on {module_name}, and there is no such module.")


def after(owner, name):
    """Makes `owner.name` pass its result and its arguments to the decorated function, and return what that returns."""
    original = getattr(owner, name)

    def install(change):
        @wraps(original)
        def replacement(*arguments, **options):
            return change(original(*arguments, **options), *arguments, **options)

        setattr(owner, name, replacement)

    return install


# The libraries


@when_imported("torch")
def zero_fresh_tensors(torch):
    def attach():
        import ctypes

        from tests.cuda.stand_in.build import FRESH_TENSORS

        ctypes.CDLL(str(FRESH_TENSORS)).zero_fresh_tensors()

    torch.cuda._lazy_call(attach)


@when_imported("torch")
def do_without_cudnn(torch):
    """cuDNN has its own copy of the CUDA runtime, which the stand-in cannot replace."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


@when_imported("triton.runtime.autotuner")
def try_one_configuration(autotuner):
    """Triton would compile every configuration of a kernel to time them, and here all are equally fast."""

    @after(autotuner.Autotuner, "prune_configs")
    def first_only(configurations, *arguments, **options):
        return configurations[:1]


@when_imported("torch._inductor.runtime.triton_heuristics")
def try_one_fused_configuration(heuristics):
    """The same, for the kernels that torch.compile writes."""

    @after(heuristics, "unique_configs")
    def first_only(configurations, *arguments):
        return configurations[:1]


@when_imported("deepspeed.runtime.zero.utils")
def take_ranks_to_agree(utils):
    """ZeRO 3 compares its order of layers with rank 0's, and no data passes between ranks."""
    assert hasattr(utils, "assert_ints_same_as_other_ranks")
    utils.assert_ints_same_as_other_ranks = lambda numbers, **options: None


@when_imported("vllm.v1.core.sched.scheduler")
def script_vllm_tokens(scheduler):
    from tests.cuda.stand_in.sampling import script_vllm

    script_vllm(scheduler.Scheduler)


# What raylrl reads back from the card


@when_imported("raylrl.actors.transformers.decoder")
def script_transformers_tokens(decoder):
    from tests.cuda.stand_in.sampling import script_decoder

    script_decoder(decoder.Decoder)


@when_imported("raylrl.sync.tensors")
def make_checksums_equal(tensors):
    """An engine takes an adapter's checksums on the CPU, where they would be real, and the learner's would not."""

    @after(tensors, "checksum")
    def always_zero(checksum, tensor):
        return 0


@when_imported("raylrl.learner.micro_batches")
def count_one_token(micro_batches):
    """A step's metrics are divided by its count of tokens, which is summed on the card."""

    @after(micro_batches.MetricSums, "totals_over_ranks")
    def with_one_token(sums, self):
        assert "trained" in sums
        return sums | {"trained": 1.0, "sampled": 1.0}


@when_imported("raylrl.learner.precision")
def make_gradients_count(precision):
    """The self-test and the benchmarks refuse a step whose gradient has a norm of zero."""

    @after(precision.MasterWeights, "_take_gradients")
    def with_norm_of_one(result, masters, *arguments):
        assert hasattr(masters, "grad_norm")
        masters.grad_norm = 1.0


@when_imported("raylrl.learner.sequence_parallel")
def find_own_targets_on_cpu(sequence_parallel):
    """The number of a rank's targets decides the shapes of its head's tensors."""
    from dataclasses import replace

    original = sequence_parallel.SequenceParallel._own_targets

    def own_targets(self, tree):
        indices = tree.predictor_indices
        return original(self, replace(tree, predictor_indices=indices.cpu())).to(indices.device)

    sequence_parallel.SequenceParallel._own_targets = own_targets


# A fall-back from a fast path is an error


@when_imported("raylrl.learner.logprobs")
def refuse_slow_paths(logprobs):
    def raise_on_notes(result, model, *arguments, **options):
        if model.notes:
            raise AssertionError(f"The learner fell back from a fast path: {model.notes}")
        return result

    for check in ("try_fast_kernels", "try_compiled_head", "try_compiled_layers"):
        after(logprobs.LogProbModel, check)(raise_on_notes)


@when_imported("raylrl.errors")
def show_whole_causes(errors):
    """A note gives only the first line of the exception behind a fall-back."""

    @after(errors, "first_line")
    def print_traceback(line, error, *others):
        if isinstance(error, Exception):
            traceback.print_exception(error, file=sys.stderr)
        return line


@when_imported("torch._dynamo")
def refuse_uncompiled_functions(dynamo):
    dynamo.config._config["fail_on_recompile_limit_hit"].default = True  # Setting it would hold for one thread only.
    warnings.filterwarnings("error", "flex_attention called without torch.compile")


# Each process's role, for the ledger. The processes that it starts inherit that.


@when_imported("raylrl.actors.engine")
def name_engines(engine):
    original = engine.Engine.__init__

    def init(self, name, *arguments, **options):
        os.environ["STAND_IN_ROLE"] = f"{name} engines"
        original(self, name, *arguments, **options)

    engine.Engine.__init__ = init


@when_imported("raylrl.learner.worker")
def name_learners(worker):
    original = worker.serve

    def serve(mailbox, name, *arguments):
        os.environ["STAND_IN_ROLE"] = f"{name} learner"
        original(mailbox, name, *arguments)

    worker.serve = serve
