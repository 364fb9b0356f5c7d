"""The settings under `models.NAME` of a model that the run trains: a policy, or a task's own reward model.

A model's *learner* is the group of DeepSpeed worker processes that trains it. The *warm-up* is supervised fine-tuning
before RL. A `Share` is a number from 0 to 1.

A `Trait` on a field says how the rest of raylrl treats the setting. A *fork* is a new run that starts from another
run's checkpoint. Giving one of these settings to a model that is not trained is an error, unless the setting is marked
`WARN_IF_UNUSED`. The base class `Placed` adds the settings `cpus`, `accelerator` and `labels`.

A resumed run may change a model's setting only if a `RESUME_` trait allows that, on the setting or on its section.
"""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.section import Placed, Schedule, Section, Share, ShareBelowOne
from raylrl.config.traits import Trait


class Lora(Section):
    rank: NonNegativeInt = 0
    """The rank of the LoRA adapter to train. At 0, there is no adapter, and all of the model's weights are trained."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha: the adapter's output is scaled by alpha / rank. If unset, it equals the rank."""
    targets: list[str] | None = None
    """The names of the modules that get LoRA adapters. If unset, all linear layers do, except the routers and the
    routed experts of a mixture of experts."""
    layers: PositiveInt | None = None
    """If set, only this many of the model's last layers get LoRA adapters, and the backward pass skips the others."""


class LearnerSettings(Placed):
    workers: PositiveInt = 1
    """How many processes train the model. If unset, it equals learner.sequence_parallel if you set that. Otherwise, on
    GPUs, raylrl chooses it."""
    sequence_parallel: PositiveInt = 1
    """Over how many of the learner's workers the tokens of each micro-batch are split, so that longer sequences fit."""
    gpus: Share = 0
    """The share of one GPU that each of the learner's workers gets. If you set 0, the model is trained on CPUs. On
    GPUs, raylrl chooses this unless it is set."""
    max_gpu_memory_gb: PositiveFloat | None = None
    """The most GPU memory, in GB, that torch may reserve in each of the learner's workers. If unset, the limit on a
    shared GPU is its memory minus what the plan gives to the other processes."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """DeepSpeed's ZeRO stage, from 0 to 3. On GPUs, raylrl chooses this unless it is set."""
    offload: bool = False
    """Whether to keep the optimiser's state and the KL reference in host memory. This needs learner.zero above 0."""
    gradient_checkpointing: bool = False
    """Whether to save memory by computing each layer's activations again in the backward pass."""
    tiled_mlp: bool = False
    """Whether to save memory by computing norms and feed-forward blocks again in the backward pass. The
    feed-forward blocks are computed for one slice of the tokens at a time."""
    offload_activations: bool = False
    """Whether to keep each layer's input in host memory until the backward pass. This turns gradient checkpointing
    on."""
    compile: bool = True
    """Whether to speed up the layers and the output head with torch.compile, in bf16 on a GPU. The run then takes
    longer to start."""
    micro_batch_tokens: PositiveInt = 8192
    """How many tokens are packed into one micro-batch for each worker. This changes memory use and speed, but not the
    gradient. On GPUs, raylrl chooses this unless it is set."""
    deepspeed: dict[str, Any] = {}
    """Further entries to merge into the DeepSpeed config that raylrl builds."""

    @model_validator(mode="after")
    def _check_offload_has_a_zero_stage(self) -> Self:
        if self.offload and self.zero == 0:
            raise ValueError("offload needs zero=1, 2 or 3")
        return self

    @model_validator(mode="after")
    def _check_workers_form_whole_groups(self) -> Self:
        if self.workers % self.sequence_parallel:
            raise ValueError(f"workers is {self.workers}, and must be a multiple of sequence_parallel")
        return self

    @property
    def uses_gradient_checkpointing(self) -> bool:
        """Whether gradient checkpointing is on, by either of the settings that turn it on."""
        return self.gradient_checkpointing or self.offload_activations


class TrainedModelSettings(Section):
    warmup: bool | None = None
    """Whether this policy takes part in the supervised warm-up. If unset, the policy takes part unless it starts from
    an adapter or from a model that raylrl exported."""
    lr: Annotated[NonNegativeFloat, Trait.RESUME_MAY_CHANGE] = 1e-6
    """The peak learning rate of the model's AdamW optimiser."""
    lr_schedule: Annotated[Schedule, Trait.RESUME_MAY_CHANGE] = "constant"
    """How the learning rate decays from its peak over the run."""
    lr_ramp_steps: Annotated[NonNegativeInt, Trait.RESUME_MAY_CHANGE] = 0
    """Over how many steps the learning rate first rises linearly to its peak. Other trainers call these warm-up
    steps."""
    betas: Annotated[tuple[ShareBelowOne, ShareBelowOne], Trait.RESUME_MAY_CHANGE] = (0.9, 0.999)
    """AdamW's beta1 and beta2, the decay rates of its moving averages."""
    weight_decay: Annotated[NonNegativeFloat, Trait.RESUME_MAY_CHANGE] = 0.0
    """The weight decay of the model's AdamW optimiser."""
    max_grad_norm: Annotated[NonNegativeFloat, Trait.RESUME_MAY_CHANGE] = 1.0
    """The norm to which gradients are clipped. 0 turns clipping off."""
    train_routers: Annotated[bool, Trait.FORK_CANNOT_CHANGE, Trait.NEEDED_FOR_EXPORT, Trait.WARN_IF_UNUSED] = False
    """Whether to train the routers of a mixture of experts too. With LoRA, both the routers and the routed experts then
    get adapters."""
    lora: Annotated[Lora, Trait.FORK_CANNOT_CHANGE, Trait.NEEDED_FOR_EXPORT] = Lora()
    learner: Annotated[LearnerSettings, Trait.RESUME_MAY_CHANGE, Trait.WARN_IF_UNUSED] = LearnerSettings()
