"""Every setting that is not a task's own, with its type and default. docs/settings.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Profile = Literal["cpu", "gpu", "paper"]
Schedule = Literal["constant", "linear", "cosine"]
GpuShare = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
TopP = Annotated[float, Field(gt=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Sampling(Section):
    max_tokens: PositiveInt = 1024
    min_tokens: NonNegativeInt = 0
    temperature: NonNegativeFloat = 1.0
    top_p: TopP = 1.0
    top_k: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        return self

    @property
    def matches_learner(self) -> bool:
        """Whether the learner's log-probs describe the distribution that this draws from."""
        return self.temperature > 0 and self.top_p == 1 and self.top_k == 0 and self.repetition_penalty == 1

    def changed(self, changes: dict[str, Any]) -> "Sampling":
        return Sampling(**self.model_dump() | changes) if changes else self


class SamplingChanges(Section):
    """Fields of `Sampling` to replace; the rest stay as the model has them."""

    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None
    top_k: NonNegativeInt | None = None
    repetition_penalty: PositiveFloat | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Lora(Section):
    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None
    targets: list[str] | None = None


class LearnerSettings(Section):
    workers: PositiveInt = 1
    gpus: GpuShare = 0
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    offload: bool = False
    gradient_checkpointing: bool = False
    micro_batch_tokens: PositiveInt = 8192
    deepspeed: dict[str, Any] = {}

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and self.zero == 0:
            raise ValueError("offload needs zero=1, 2 or 3")
        return self


class ModelSettings(Section):
    path: str | None = None
    adapter: str | None = None
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    alias: str | None = None
    sampling: Sampling = Sampling()
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    # A model that we host.
    engine: Literal["vllm", "transformers"] | None = None
    replicas: PositiveInt = 1
    gpus: GpuShare = 0
    tensor_parallel: PositiveInt = 1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    max_model_len: PositiveInt | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.85
    engine_kwargs: dict[str, Any] = {}

    # A model behind a URL.
    api_key_env: str | None = None
    concurrency: PositiveInt = 32
    timeout_s: PositiveFloat = 120
    retries: NonNegativeInt = 5
    extra_body: dict[str, Any] = {}

    # A trained model.
    lr: NonNegativeFloat = 1e-6
    lr_schedule: Schedule = "constant"
    lr_ramp_steps: NonNegativeInt = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    lora: Lora = Lora()
    learner: LearnerSettings = LearnerSettings()

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.url or self.alias)

    @property
    def is_hosted(self) -> bool:
        return bool(self.path and not self.url and not self.alias)

    @property
    def engine_name(self) -> str:
        return self.engine or ("vllm" if self.gpus else "transformers")


class DataSettings(Section):
    train: str | None = None
    eval: str | None = None
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    on_bad_row: Literal["error", "skip"] = "error"


class BatchSettings(Section):
    prompts: PositiveInt = 8
    group_size: PositiveInt = 5
    passes: PositiveInt = 1
    minibatches: PositiveInt = 1


class AdvantageSettings(Section):
    std: Literal["sample", "population", "none"] = "sample"
    eps: NonNegativeFloat = 1e-6


class LossSettings(Section):
    aggregate: Literal["token_mean", "sequence_mean", "sequence_sum"] = "token_mean"
    clip: PositiveFloat = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    mask_truncated: bool = False


class KlSettings(Section):
    coef: NonNegativeFloat = 0.0
    estimator: Literal["k2", "k3"] = "k2"


class WarmupSettings(Section):
    steps: NonNegativeInt = 0
    rows: PositiveInt = 16
    lr: PositiveFloat = 1e-5
    lr_schedule: Schedule = "constant"


class EvalSettings(Section):
    every: NonNegativeInt = 50
    samples: PositiveInt = 1
    max_rows: PositiveInt | None = None
    sampling: SamplingChanges = SamplingChanges()


class SyncSettings(Section):
    every: PositiveInt = 1
    bucket_mb: PositiveFloat = 256
    max_gap: PositiveFloat | None = None


class CheckpointSettings(Section):
    every: NonNegativeInt = 0

    @model_validator(mode="after")
    def _off(self) -> Self:
        if self.every:
            raise ValueError("this version writes no checkpoints, only final/; leave checkpoint.every at 0")
        return self


class RolloutSettings(Section):
    workers: PositiveInt = 1
    concurrency: PositiveInt = 256


class Timeouts(Section):
    start_s: PositiveFloat = 1800
    episode_s: PositiveFloat = 3600
    step_s: PositiveFloat = 3600
    sync_s: PositiveFloat = 600


class Settings(Section):
    """A run's settings. A task subclasses this to add its own, which then sit at top level."""

    task: str = ""
    profile: Profile = "cpu"
    output: str | None = None
    seed: NonNegativeInt = 0
    steps: NonNegativeInt | None = None
    epochs: PositiveFloat | None = None
    algo: Literal["grpo"] = "grpo"
    staleness: NonNegativeInt = 0
    on_judge_failure: Literal["exclude", "zero"] = "exclude"
    judge_outage_steps: PositiveInt = 5
    replies: str | None = None
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    loss: LossSettings = LossSettings()
    kl: KlSettings = KlSettings()
    warmup: WarmupSettings = WarmupSettings()
    eval: EvalSettings = EvalSettings()
    sync: SyncSettings = SyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    rollout: RolloutSettings = RolloutSettings()
    timeouts: Timeouts = Timeouts()
    models: dict[str, ModelSettings] = {}
    prompts: dict[str, str] = {}

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    def has_model(self, name: str) -> bool:
        """Whether `name` has a path, a URL or an alias."""
        return name in self.models and self.models[name].is_set

    def target_of(self, name: str) -> str:
        """The model that serves `name`: itself, unless it is an alias."""
        return self.models[name].alias or name

    def shared(self) -> "Settings":
        """These settings without a task's own, for actors that do not load the task's code."""
        return Settings.model_construct(**{name: getattr(self, name) for name in Settings.model_fields})
