"""A run's settings, with their types and defaults. docs/settings.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.models import START, ModelSettings, SamplingChanges
from raylrl.config.section import Placed, Pooled, Schedule, Section, Share, ShareBelowOne

Profile = Literal["cpu", "gpu", "paper"]
Algo = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "magrpo"]


class DataSettings(Section):
    train: str | None = None
    eval: str | None = None
    eval_fraction: ShareBelowOne = 0.1
    on_bad_row: Literal["error", "skip"] = "error"
    on_long_row: Literal["skip"] | None = None
    max_prompt_tokens: PositiveInt | None = None

    @property
    def skips_long_rows(self) -> bool:
        return "skip" in (self.on_long_row, self.on_bad_row)


class BatchSettings(Section):
    prompts: PositiveInt = 8
    group_size: PositiveInt = 5
    passes: PositiveInt = 1
    minibatches: PositiveInt = 1
    refills: NonNegativeInt = 0
    max_empty_steps: PositiveInt = 5

    @model_validator(mode="after")
    def _can_differ(self) -> Self:
        if self.refills and self.group_size < 2:
            raise ValueError("refills drop groups with equal rewards, so group_size must be at least 2")
        return self


class OverlongSettings(Section):
    share: Share = 0.0
    penalty: NonNegativeFloat = 1.0


class AdvantageSettings(Section):
    baseline: Literal["mean", "leave_one_out"] = "mean"
    std: Literal["sample", "population", "none"] = "sample"
    eps: NonNegativeFloat = 1e-6
    min_std: NonNegativeFloat = 0.0
    custom: str | None = None


class LossSettings(Section):
    aggregate: Literal["token_mean", "sequence_mean", "sequence_sum", "budget_mean"] = "token_mean"
    objective: Literal["clipped", "cispo"] = "clipped"
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    clip: PositiveFloat = 0.2
    clip_high: PositiveFloat | None = None
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    mask_truncated: bool = False
    entropy_coef: float = 0.0
    custom: str | None = None


class KlSettings(Section):
    coef: NonNegativeFloat = 0.0
    estimator: Literal["k1", "k2", "k3"] = "k2"
    in_reward: bool = False
    target: PositiveFloat | None = None
    horizon: PositiveInt = 10_000


class PpoSettings(Section):
    gamma: Share = 1.0
    lam: Share = 0.95
    value_coef: NonNegativeFloat = 0.1
    value_clip: PositiveFloat = 0.2
    value_lr_factor: PositiveFloat = 1.0
    max_ratio: Annotated[float, Field(gt=1)] | None = 10.0


class WarmupSettings(Section):
    steps: NonNegativeInt = 0
    epochs: NonNegativeFloat = 0
    rows: PositiveInt = 16
    max_tokens: PositiveInt | None = None
    lr: PositiveFloat = 1e-5
    lr_schedule: Schedule = "constant"
    max_grad_norm: NonNegativeFloat | None = None
    lora_dropout: ShareBelowOne = 0.0
    separate: bool = False

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class RewardModelSettings(Section):
    max_rows: PositiveInt | None = None
    pairs: PositiveInt = 16
    epochs: PositiveFloat = 1


class SandboxSettings(Pooled):
    concurrency: PositiveInt = 2
    timeout_s: PositiveFloat = 30
    memory_mb: PositiveInt = 1024
    output_kb: PositiveInt = 256
    files_mb: PositiveFloat = 32
    processes: NonNegativeInt = 16
    unconfined: bool = False


class EvalSettings(Section):
    every: NonNegativeInt = 50
    samples: PositiveInt = 1
    max_rows: PositiveInt | None = None
    before_warmup: bool = False
    sampling: SamplingChanges = SamplingChanges()


class SyncSettings(Section):
    every: PositiveInt = 1
    bucket_mb: PositiveFloat = 256
    max_gap: PositiveFloat | None = None


class CheckpointSettings(Section):
    every: NonNegativeInt = 20
    keep: PositiveInt = 2


class RecoverySettings(Section):
    retries: NonNegativeInt = 3
    node_retries: NonNegativeInt = 20
    max_set_aside: Share = 0.1


class GuardSettings(Section):
    warn_steps: PositiveInt = 5
    stop_steps: NonNegativeInt = 25
    max_logprob_gap: PositiveFloat | None = 0.2
    min_entropy_share: Share = 0.02


class BudgetSettings(Section):
    hours: PositiveFloat | None = None
    gpu_hours: PositiveFloat | None = None
    judge_tokens: PositiveInt | None = None


class RolloutSettings(Placed):
    workers: PositiveInt = 1
    concurrency: PositiveInt = 256
    processes: PositiveInt | None = None


class ClusterSettings(Section):
    wait_for_nodes: bool = False
    grow_after_s: PositiveFloat = 30
    shrink_after_s: PositiveFloat = 120


class Timeouts(Section):
    start_s: PositiveFloat = 1800
    episode_s: PositiveFloat = 3600
    prepare_s: PositiveFloat = 86_400
    step_s: PositiveFloat = 3600
    sync_s: PositiveFloat = 600
    health_s: PositiveFloat = 300
    stall_s: PositiveFloat = 600
    storage_s: PositiveFloat = 1800


class Settings(Section):
    """A run's settings. A task subclasses this to add its own, which then sit at top level."""

    task: str = ""
    profile: Profile = "cpu"
    output: str | None = None
    seed: NonNegativeInt = 0
    steps: NonNegativeInt | None = None
    epochs: PositiveFloat | None = None
    algo: Algo = "grpo"
    staleness: NonNegativeInt = 0
    on_judge_failure: Literal["exclude", "zero"] = "exclude"
    deterministic: bool = False
    timeline: bool = False
    judge_outage_s: PositiveFloat = 1800
    judge_outage_steps: PositiveInt = 5
    verdicts: str | None = None
    replies: str | None = None
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    overlong: OverlongSettings = OverlongSettings()
    loss: LossSettings = LossSettings()
    kl: KlSettings = KlSettings()
    ppo: PpoSettings = PpoSettings()
    warmup: WarmupSettings = WarmupSettings()
    reward_model: RewardModelSettings = RewardModelSettings()
    sandbox: SandboxSettings = SandboxSettings()
    eval: EvalSettings = EvalSettings()
    sync: SyncSettings = SyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    recovery: RecoverySettings = RecoverySettings()
    guards: GuardSettings = GuardSettings()
    budget: BudgetSettings = BudgetSettings()
    rollout: RolloutSettings = RolloutSettings()
    cluster: ClusterSettings = ClusterSettings()
    timeouts: Timeouts = Timeouts()
    models: dict[str, ModelSettings] = {}
    prompts: dict[str, str] = {}

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    @model_validator(mode="after")
    def _kl_has_a_gradient(self) -> Self:
        if self.kl.estimator == "k1" and not self.kl.in_reward:
            raise ValueError("kl.estimator=k1 needs kl.in_reward=true: as a loss, its expected gradient is zero")
        return self

    @model_validator(mode="after")
    def _custom_advantage_has_groups(self) -> Self:
        if self.advantage.custom and self.has_token_advantages:
            raise ValueError(f"advantage.custom compares a group's replies, and algo={self.algo} has no groups")
        return self

    def named_functions(self) -> dict[str, str]:
        """Each `./file.py:function` among the settings, with its key."""
        return {
            it: key
            for key, it in (("loss.custom", self.loss.custom), ("advantage.custom", self.advantage.custom))
            if it
        }

    @property
    def has_token_advantages(self) -> bool:
        """Whether the learner computes them, with no groups."""
        return self.algo in ("ppo", "reinforce_pp")

    def starts_as(self, policy: str) -> bool:
        """Whether the task uses `policy@start`, and the user has not made that another model."""
        start, own = self.models.get(policy + START), self.models[policy]
        return start is not None and start.is_hosted and (start.path, start.adapter) == (own.path, own.adapter)

    def merges_warmup(self, policy: str) -> bool:
        """Whether the warm-up's adapter is merged into the base, over which RL trains another."""
        return bool(self.models[policy].lora.rank and self.warmup.separate)

    def has_model(self, name: str) -> bool:
        """Whether `name` has a path, a URL or an alias."""
        return name in self.models and self.models[name].is_set

    def target_of(self, name: str) -> str:
        """The model that serves `name`: itself, unless it is an alias."""
        return self.models[name].alias or name

    def shared(self) -> "Settings":
        """These settings without a task's own, for actors that do not load the task's code."""
        return Settings.model_construct(**{name: getattr(self, name) for name in Settings.model_fields})
