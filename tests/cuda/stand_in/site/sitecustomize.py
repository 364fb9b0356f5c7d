"""Python imports this as it starts, in every process on the stand-in: Ray's workers and vLLM's too."""

import gc

import tests.cuda.stand_in.replacements  # noqa: F401

gc.set_threshold(200_000)  # These processes mostly import and compile, which frequent collections slow down.
