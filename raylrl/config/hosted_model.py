"""The settings under `models.NAME` of a hosted model: one whose weights raylrl loads and runs in its own engines.

An *engine* is a process that samples from a model, by vLLM or by transformers. A *learner* is the group of processes
that trains one. A *scorer* is a model that gives scores or embeddings, and writes no text. A *replica* is one copy of a
model's engine. A `Share` is a number from 0 to 1.

A `Trait` on a field says how the rest of raylrl treats the setting. A *fork* is a new run that starts from another
run's checkpoint. A config file that gives a setting marked `IMPLIES_HOSTING` is taken to mean that raylrl loads the
model. A change to a setting that `AFFECTS_PROMPTS` makes the cached checks of prompts' lengths stale. A policy's frozen
copy from before RL inherits each setting that `AFFECTS_REPLIES`. Giving one of these settings to a model that is not
hosted is an error, unless the setting is `SILENT_IF_UNUSED`, or `ONLY_TUNES_ENGINES`, which gets a warning.

A resumed run may change a model's setting only if a `RESUME_` trait allows that, on the setting or on its section.
"""

from typing import Annotated, Any, Literal

from pydantic import PositiveFloat, PositiveInt

from raylrl.config.section import PositiveShare, Section, Share
from raylrl.config.traits import Trait

SEQUENCES_AT_ONCE = {"vllm": 128, "transformers": 64}  # By engine. 128 is the default of vLLM's AsyncLLM.


class HostedModelSettings(Section):
    engine: Annotated[
        Literal["vllm", "transformers"] | None,
        Trait.RESUME_MAY_CHANGE,
        Trait.AFFECTS_REPLIES,
        Trait.IMPLIES_HOSTING,
        Trait.ONLY_TUNES_ENGINES,
    ] = None
    """The inference engine that samples from the model. If unset, it is vllm on GPUs and transformers on CPUs."""
    gpus: Annotated[Share, Trait.RESUME_MAY_CHANGE, Trait.IMPLIES_HOSTING, Trait.SILENT_IF_UNUSED] = 0
    """The share of one GPU that each of the model's engine processes gets. If you set 0, the engines run on CPUs. On
    GPUs, raylrl chooses this unless it is set."""
    cpu_share: Annotated[PositiveShare, Trait.RESUME_MAY_CHANGE, Trait.SILENT_IF_UNUSED] = 1
    """The share of a node's CPU cores that the model's engine and learner compute on."""
    tensor_parallel: Annotated[
        PositiveInt, Trait.RESUME_MAY_CHANGE, Trait.IMPLIES_HOSTING, Trait.ONLY_TUNES_ENGINES
    ] = 1
    """How many GPUs each vLLM replica of the model is split over, by tensor parallelism. On GPUs, raylrl chooses this
    unless it is set."""
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], Trait.RESUME_MAY_CHANGE, Trait.AFFECTS_REPLIES, Trait.NEEDED_FOR_EXPORT
    ] = "auto"
    """The precision that the model's engine and learner compute in. With `auto`, it is bfloat16 where the hardware
    supports that, but float32 for a reward model or an encoder."""
    quantization: Annotated[
        Literal["none", "int4"] | None,
        Trait.FORK_CANNOT_CHANGE,
        Trait.AFFECTS_REPLIES,
        Trait.NEEDED_FOR_EXPORT,
        Trait.IMPLIES_HOSTING,
    ] = None
    """How the model's weights are quantised. With `int4`, they are held in 4 bits, as for QLoRA. With `none`, FP8 or
    MXFP4 files are converted to bf16. If unset, the weights stay as they are in the model's files."""
    max_model_len: Annotated[
        PositiveInt | None, Trait.RESUME_MAY_CHANGE, Trait.AFFECTS_PROMPTS, Trait.AFFECTS_REPLIES
    ] = None
    """The most tokens in a prompt and its reply together. The model's own context length applies if it is shorter."""
    gpu_memory_utilization: Annotated[PositiveShare, Trait.RESUME_MAY_CHANGE, Trait.ONLY_TUNES_ENGINES] = 0.85
    """The share of its GPU's memory that vLLM may use. On GPUs, raylrl chooses this unless it is set."""
    max_gpu_memory_gb: Annotated[PositiveFloat | None, Trait.RESUME_MAY_CHANGE, Trait.SILENT_IF_UNUSED] = None
    """The most GPU memory, in GB, that torch may reserve in each process that serves the model. If unset, the limit on
    a shared GPU is its memory minus what the plan gives to the other processes."""
    engine_kwargs: Annotated[
        dict[str, Any], Trait.RESUME_MAY_CHANGE, Trait.IMPLIES_HOSTING, Trait.ONLY_TUNES_ENGINES
    ] = {}
    """Further arguments for vLLM, which are passed on unchanged. The transformers engine reads only max_num_seqs, which
    is 64 by default."""

    @property
    def engine_name(self) -> str:
        """The engine that the model runs in, whether or not `engine` is set."""
        if self.engine:
            return self.engine
        return "vllm" if self.gpus else "transformers"

    @property
    def sequences_at_once(self) -> int:
        """The most sequences that one replica of the engine decodes at once."""
        return self.engine_kwargs.get("max_num_seqs") or SEQUENCES_AT_ONCE[self.engine_name]
