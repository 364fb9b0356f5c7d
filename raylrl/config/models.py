"""The settings under `models.NAME`. docs/settings.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.section import Placed, Pooled, PositiveShare, Schedule, Section, Share, ShareBelowOne

START = "@start"  # After a policy's name: that policy as RL began.


class Sampling(Section):
    max_tokens: PositiveInt = 1024
    min_tokens: NonNegativeInt = 0
    temperature: NonNegativeFloat = 1.0
    top_p: PositiveShare = 1.0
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
    top_p: PositiveShare | None = None
    top_k: NonNegativeInt | None = None
    repetition_penalty: PositiveFloat | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Lora(Section):
    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None
    targets: list[str] | None = None
    layers: PositiveInt | None = None


class LearnerSettings(Placed):
    workers: PositiveInt = 1
    gpus: Share = 0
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


class ModelSettings(Pooled):
    path: str | None = None
    adapter: str | None = None
    merge_folder: str | None = None
    url: Annotated[str, Field(pattern=r"^https?://")] | None = None
    alias: str | None = None
    sampling: Sampling = Sampling()
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    response_template: dict[str, Any] | None = None
    attempts: PositiveInt = 3

    # A model that we host.
    engine: Literal["vllm", "transformers"] | None = None
    gpus: Share = 0
    cpu_share: PositiveShare = 1
    tensor_parallel: PositiveInt = 1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    max_model_len: PositiveInt | None = None
    gpu_memory_utilization: PositiveShare = 0.85
    engine_kwargs: dict[str, Any] = {}

    # A model behind a URL.
    api_key_env: str | None = None
    concurrency: PositiveInt = 32
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    structured_output: Literal["auto", "regex", "json_schema", "none"] = "auto"
    timeout_s: PositiveFloat = 120
    retries: NonNegativeInt = 5
    extra_body: dict[str, Any] = {}

    # A trained model.
    warmup: bool | None = None
    lr: NonNegativeFloat = 1e-6
    lr_schedule: Schedule = "constant"
    lr_ramp_steps: NonNegativeInt = 0
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.999)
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
