"""A run's settings, with their types, defaults and meanings. `--help` and docs/settings.md are made from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raylrl.config.data import EVAL, TRAIN, DataSettings, name_of_source
from raylrl.config.kinds import Code, Place, Text
from raylrl.config.models import START, ModelSettings, SamplingChanges
from raylrl.config.section import CommaList, Placed, Pooled, Schedule, Section, Share, ShareBelowOne

Profile = Literal["cpu", "gpu", "paper"]
Algo = Literal[
    "grpo",
    "dr_grpo",
    "dapo",
    "gspo",
    "cispo",
    "scalerl",
    "rloo",
    "reinforce_pp",
    "ppo",
    "magrpo",
    "distill",
    "sft",
    "dpo",
]
OFFLINE_ALGOS = ("sft", "dpo")
TEACHER = "teacher"


class BatchSettings(Section):
    prompts: PositiveInt = 8
    """Rows in a step."""
    group_size: PositiveInt = 5
    """Replies to a row."""
    passes: PositiveInt = 1
    """Passes over a step's batch."""
    minibatches: PositiveInt = 1
    """Updates in a pass."""
    refills: NonNegativeInt = 0
    """How often a row whose rewards are all equal is replaced by another."""
    drop_flat: bool = False
    """Without refills, such a group still leaves the loss's normalisation."""
    max_empty_steps: PositiveInt = 5
    """With refills, the run ends after this many steps in a row with no group left."""

    @model_validator(mode="after")
    def _can_differ(self) -> Self:
        if self.refills and self.group_size < 2:
            raise ValueError("refills drop groups with equal rewards, so group_size must be at least 2")
        return self


class RetireSettings(Section):
    reward: float | None = None
    """A row whose replies average this much is retired: when it is next due, another is sampled. Unset: none is."""
    comeback: Share = 0.1
    """The chance that a retired row is sampled after all, each time that it is due."""


class DistillSettings(Section):
    coef: NonNegativeFloat = 0.0
    """Adds this times models.teacher's log-prob, less the sampler's, to each token's advantage."""


class OverlongSettings(Section):
    share: Share = 0.0
    """A penalty rises from 0 over this last share of max_tokens."""
    penalty: NonNegativeFloat = 1.0
    """Its size at max_tokens."""


class AdvantageSettings(Section):
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """The mean of a reply's group, or of the others in it."""
    std: Literal["sample", "population", "batch", "none"] = "sample"
    """The spread that an advantage is divided by: of its group's rewards, or of the step's advantages."""
    eps: NonNegativeFloat = 1e-6
    """Added to that spread."""
    min_std: NonNegativeFloat = 0.0
    """The least that spread is taken to be."""
    custom: Code | None = None
    """./file.py:function, in place of the built-in advantage."""


class LossSettings(Section):
    aggregate: Literal["token_mean", "sequence_mean", "sequence_sum", "budget_mean", "prompt_mean"] = "token_mean"
    """How token losses become one, always over the whole update. budget_mean divides by replies x max_tokens."""
    objective: Literal["clipped", "cispo"] = "clipped"
    """PPO's clipped objective, or CISPO's capped weights."""
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    """Each token's own, or its reply's geometric mean or product."""
    clip: PositiveFloat = 0.2
    """How far below 1 the ratio is clipped."""
    clip_high: PositiveFloat | None = None
    """How far above 1. Unset: as clip. An algo's default is also unset by a wider clip that you give."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """Caps the ratio where the advantage is negative."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Caps the correction for a stale or differently rounded sampler. null turns the correction off."""
    importance_band: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]] | None = None
    """A token leaves the loss if its learner-to-sampler ratio is outside this. [0.5,5] keeps mixtures stable."""
    mask_truncated: bool = False
    """A reply that was cut off leaves the loss, and stays in its group's baseline."""
    entropy_coef: float = 0.0
    """A bonus on the mean entropy."""
    custom: Code | None = None
    """./file.py:function, in place of the built-in loss."""


class KlSettings(Section):
    coef: NonNegativeFloat = 0.0
    """The weight of the KL to the policy as RL began. At 0, no reference is kept."""
    estimator: Literal["k1", "k2", "k3"] = "k2"
    """k1 needs in_reward."""
    in_reward: bool = False
    """Takes the penalty from the reward, and does not add it to the loss."""
    target: PositiveFloat | None = None
    """The coefficient adapts to hold a reply's summed KL near this."""
    horizon: PositiveInt = 10_000
    """The replies over which it adapts."""


class PpoSettings(Section):
    gamma: Share = 1.0
    """GAE's discount."""
    lam: Share = 0.95
    """GAE's lambda."""
    value_coef: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    value_clip: PositiveFloat = 0.2
    """How far a value may move from the old one."""
    value_lr_factor: PositiveFloat = 1.0
    """The value head's learning rate over the policy's."""
    max_ratio: Annotated[float, Field(gt=1)] | None = 10.0
    """A reply whose mean ratio exceeds it sits that update out."""


class WarmupSettings(Section):
    steps: NonNegativeInt = 0
    """Supervised steps before RL."""
    epochs: NonNegativeFloat = 0
    """Or passes over the demonstrations."""
    rows: PositiveInt = 16
    """Rows in each step."""
    max_tokens: PositiveInt | None = None
    """Longer demonstrations are skipped and counted."""
    lr: PositiveFloat = 1e-5
    """The peak learning rate."""
    lr_schedule: Schedule = "constant"
    """How it falls."""
    max_grad_norm: NonNegativeFloat | None = None
    """Unset: the model's."""
    lora_dropout: ShareBelowOne = 0.0
    """For adapters, in the warm-up alone."""
    separate: bool = False
    """Writes the result to stages/sft. An adapter is then merged, and RL trains a new one."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class RewardModelSettings(Section):
    max_rows: PositiveInt | None = None
    """Rows to build pairs from. Unset: all."""
    pairs: PositiveInt = 16
    """Pairs in a step. The optimiser's settings are the model's own."""
    epochs: PositiveFloat = 1
    """Passes over the pairs."""


class SandboxSettings(Pooled):
    concurrency: PositiveInt = 2
    """Programs at once in each replica."""
    timeout_s: PositiveFloat = 30
    """A program's wall time."""
    memory_mb: PositiveInt = 1024
    """A program's memory."""
    output_kb: PositiveInt = 256
    """Its standard output and error together."""
    files_mb: PositiveFloat = 32
    """All that it writes."""
    processes: NonNegativeInt = 16
    """Its further processes and threads at once."""
    unconfined: bool = False
    """Runs programs where they cannot be confined, with your files and your network in reach."""


class EvalSettings(Section):
    every: NonNegativeInt = 50
    """Steps between evaluations. 0 turns them off. Otherwise step 0 and the last step are evaluated too."""
    samples: PositiveInt = 1
    """Replies to each held-out row. From 2, they also give pass@K."""
    pass_by: str = "reward"
    """What decides whether a reply passes: its reward, or a part such as reward/correct."""
    pass_threshold: float = 1.0
    """The least of that which passes."""
    max_rows: PositiveInt | None = None
    """For each set. Unset: all held-out rows."""
    before_warmup: bool = False
    """Evaluates the untrained policies too."""
    sampling: SamplingChanges = SamplingChanges()


class SyncSettings(Section):
    every: PositiveInt = 1
    """Steps between sending weights to the engines."""
    bucket_mb: PositiveFloat = 256
    """The size of each part of a broadcast."""
    max_gap: PositiveFloat | None = None
    """An engine serves only if its mean log-prob gap is within this. Unset: 0.001 in fp32, and 0.2 in bf16."""


class CheckpointSettings(Section):
    every: NonNegativeInt = 20
    """Steps between checkpoints, in every stage. 0 turns them off, and with them resuming and restarts."""
    keep: PositiveInt = 2
    """This many of the latest are kept, and the best."""
    best_by: str = "eval/reward"
    """The metric that is highest in the best. After a minus, as in -eval/loss, it is lowest."""


class RecoverySettings(Section):
    retries: NonNegativeInt = 3
    """Restarts without a new checkpoint in between, and replacements in a row that never serve."""
    node_retries: NonNegativeInt = 20
    """The same for lost nodes, counted apart."""
    max_set_aside: Share = 0.1
    """The run ends if a larger share of rows keeps failing."""


class GuardSettings(Section):
    warn_steps: PositiveInt = 5
    """A sign of trouble that lasts this many steps gives a warning."""
    stop_steps: NonNegativeInt = 25
    """One that lasts this many ends the run. 0 never does."""
    max_logprob_gap: PositiveFloat | None = 0.2
    """A larger gap between sampler and learner is such a sign."""
    min_entropy_share: Share = 0.02
    """So is an entropy below this share of its first value."""


class BudgetSettings(Section):
    hours: PositiveFloat | None = None
    """The run saves and ends after this long, over all its starts."""
    gpu_hours: PositiveFloat | None = None
    """Or once its roles have held GPUs for this long."""
    judge_tokens: PositiveInt | None = None
    """Or once its frozen LLMs have read and written this many tokens."""


class RolloutSettings(Placed):
    workers: PositiveInt = 1
    """Actors that run the task's code."""
    concurrency: PositiveInt = 256
    """Episodes in progress at once."""
    processes: PositiveInt | None = None
    """Each worker's processes for ctx.call and reward functions. Unset: the cores, up to 8."""


class ClusterSettings(Section):
    gpus: PositiveInt | None = None
    """The GPUs to plan for. Unset: those that are up, or the profile's if an autoscaler must start them."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of each. Unset: what the cards report."""
    gpus_per_node: PositiveInt | None = None
    """For nodes that are declared, or yet to come. Unset: 8, or as on those that are up."""
    host_memory_gb: PositiveFloat | None = None
    """A GPU node's own memory, which limits offload. Unset: what the nodes report."""
    wait_for_nodes: bool = False
    """Waits for room, in place of refusing a cluster that is too small."""
    grow_after_s: PositiveFloat = 30
    """An elastic pool is watched for this long before it grows."""
    shrink_after_s: PositiveFloat = 120
    """And for this long before it shrinks."""

    @property
    def describes_gpus(self) -> bool:
        """Whether a plan can be made without looking at any."""
        return bool(self.gpus and self.gpu_memory_gb)


class Timeouts(Section):
    start_s: PositiveFloat = 1800
    """For a role to get its node, and then for a sign of work as it downloads, loads and compiles."""
    episode_s: PositiveFloat = 3600
    """For a worker none of whose rollouts ends or calls a model, and for a replica that answers no call."""
    prepare_s: PositiveFloat = 86_400
    """The same for one row's preparation."""
    step_s: PositiveFloat = 3600
    """For a learner to get through a micro-batch or an update."""
    sync_s: PositiveFloat = 600
    """For sending weights."""
    health_s: PositiveFloat = 300
    """A role that is silent for this long is replaced."""
    stall_s: PositiveFloat = 600
    """After a wait this long, the run says what it waits for."""
    storage_s: PositiveFloat = 1800
    """For a full disk or a failing bucket to recover."""


class WandbSettings(Section):
    project: str | None = None
    """Setting this, entity, name or tags turns Weights & Biases on. Unset: $WANDB_PROJECT, or raylrl."""
    entity: str | None = None
    """The user or team. Unset: $WANDB_ENTITY, or your default."""
    name: str | None = None
    """Unset: $WANDB_NAME, or the run folder's."""
    tags: CommaList[Annotated[str, BeforeValidator(str)]] = []
    """With commas between."""
    samples_every: NonNegativeInt = 0
    """Steps between tables of prompts and replies. Each evaluation then has one too. 0 sends no text."""
    finish_s: PositiveFloat = 60
    """How long a run that has ended waits for the last upload."""

    @property
    def is_on(self) -> bool:
        return bool(self.project or self.entity or self.name or self.tags)


class Settings(Section):
    """A run's settings. A task subclasses this to add its own, which then sit at top level."""

    task: Code = ""
    """A task's name, or ./file.py."""
    profile: Profile = "cpu"
    """The hardware that defaults are for. Unset: $RAYLRL_PROFILE, or the largest that the cluster's GPUs fit."""
    output: Place | None = None
    """A new or empty folder or bucket URL, or a run to resume. Unset: under $RAYLRL_STORAGE or ~/raylrl-runs."""
    start_from: Place | None = None
    """RUN@STEP: a checkpoint to fork, with its optimiser and its settings."""
    system_prompt: Text | None = None
    """For each of the policies' prompts that has none."""
    seed: NonNegativeInt = 0
    """Of the order of rows, sampling and dropout."""
    steps: NonNegativeInt | None = None
    """RL steps in all."""
    epochs: PositiveFloat | None = None
    """Or passes over the rows."""
    algo: Algo = "grpo"
    """A set of defaults for batch, advantage, loss and kl."""
    staleness: NonNegativeInt = 0
    """Steps by which sampling runs ahead. A reply lags by at most staleness + sync.every - 1."""
    colocate: bool | Literal["auto"] = "auto"
    """Whether the roles take turns on the same GPUs. auto leaves it to the plan, and is false on a CPU."""
    on_judge_failure: Literal["exclude", "zero"] = "exclude"
    """A reply with no verdict leaves the baseline and the loss, or its missing scores count as zero."""
    deterministic: bool = False
    """Fixes batches and their order, so that a run repeats bit for bit. It costs speed."""
    timeline: bool = False
    """Writes timeline.json, for Perfetto."""
    judge_outage_s: PositiveFloat = 1800
    """How long episodes wait for a judge that is down."""
    judge_outage_steps: PositiveInt = 5
    """The run ends after this many steps in a row with no usable verdict."""
    verdicts: Place | None = None
    """A folder of a remote judge's verdicts to reuse. Unset: the run's own."""
    replies: Place | None = None
    """For `raylrl score`: a file of rows with replies, or a run."""
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    overlong: OverlongSettings = OverlongSettings()
    retire: RetireSettings = RetireSettings()
    distill: DistillSettings = DistillSettings()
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
    wandb: WandbSettings = WandbSettings()
    models: dict[str, ModelSettings] = {}
    prompts: dict[str, Place] = {}
    """A file for each of the task's prompts that it replaces, as in prompts.judge=FILE."""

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

    @model_validator(mode="after")
    def _dpo_has_a_reference(self) -> Self:
        if self.algo == "dpo" and not self.kl.coef:
            raise ValueError("kl.coef is DPO's beta, and must be above 0")
        return self

    @model_validator(mode="after")
    def _sources_have_names_of_their_own(self) -> Self:
        for key in (it for it in self.data.sources(TRAIN, EVAL) if name_of_source(it) in self.models):
            raise ValueError(f"{key} has a model's name, so their metrics would be mixed up. Give it another")
        return self

    @classmethod
    def implied_models(cls, asked: dict[str, Any]) -> dict[str, str]:
        """The path of each frozen model that the user's unchecked settings name outside `models`, by its name."""
        return {}

    def named_functions(self) -> dict[str, str]:
        """Each `./file.py:function` among the settings, with its key."""
        return {
            it: key
            for key, it in (("loss.custom", self.loss.custom), ("advantage.custom", self.advantage.custom))
            if it
        }

    @property
    def has_token_advantages(self) -> bool:
        """Whether each token has its own advantage, as under PPO and REINFORCE++, with no group baseline."""
        return self.algo in ("ppo", "reinforce_pp")

    @property
    def is_offline(self) -> bool:
        """Whether it learns from the rows' own answers, and so samples nothing."""
        return self.algo in OFFLINE_ALGOS

    def uses_start_model(self, policy: str) -> bool:
        """Whether the task uses `policy@start`, and the user has not made that another model."""
        start, own = self.models.get(policy + START), self.models[policy]
        return start is not None and start.is_hosted and (start.path, start.adapter) == (own.path, own.adapter)

    def merges_warmup(self, policy: str) -> bool:
        """Whether the warm-up's adapter is merged into the base, over which RL trains another."""
        return bool(self.models[policy].lora.rank and self.warmup.separate)

    def takes_turns(self, name: str, *, learner: bool = False) -> bool:
        """Whether the model's engines, or its learner, do. If any role is on a GPU, those on CPUs stay awake."""
        if self.colocate is not True or name not in self.models or not self.models[name].is_hosted:
            return False
        own = self.models[name]
        uses_gpus = any(it.gpus or it.learner.gpus for it in self.models.values() if it.is_hosted)
        return bool((own.learner if learner else own).gpus) == uses_gpus

    def has_model(self, name: str) -> bool:
        """Whether `name` has a path, a URL or an alias."""
        return name in self.models and self.models[name].is_set

    def target_of(self, name: str) -> str:
        """The model that serves `name`: itself, unless it is an alias."""
        return self.models[name].alias or name

    def shared(self) -> "Settings":
        """These settings without a task's own, for actors that do not load the task's code."""
        return Settings.model_construct(**{name: getattr(self, name) for name in Settings.model_fields})
