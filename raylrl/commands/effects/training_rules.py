"""What a run does not read, by its algorithm and its stages."""

from collections.abc import Iterator

from raylrl.commands.effects.usage import Usage
from raylrl.config.settings import Settings
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.saved_run import run_and_step
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread, keys_of
from raylrl.tasks.user_code import Keywords

CLIPS = keys_of("loss", "clip clip_high dual_clip")
OF_A_WARMUP = keys_of("warmup", "rows max_tokens lr lr_schedule max_grad_norm lora_dropout separate")


def training_rules(usage: Usage) -> Iterator[Unread]:
    settings = usage.job.settings
    yield from _stage_rules(usage)
    if settings.is_offline:
        yield from _offline_rules(settings)
    else:
        yield from _advantage_rules(usage)
        yield from _loss_rules(usage)
        yield from _kl_rules(usage)
        yield from _batch_rules(settings)
        yield from _judge_rules(usage)
    if not settings.wandb.is_on:
        yield Unread(["wandb"])


def _stage_rules(usage: Usage) -> Iterator[Unread]:
    job, settings = usage.job, usage.job.settings
    policies = job.task.policies
    if not (settings.warmup.steps or settings.warmup.epochs):
        keys = [*OF_A_WARMUP, *(f"models.{name}.warmup" for name in policies)]
        if settings.is_offline:
            advice = f"algo={settings.algo} takes batch.prompts and the model's own, such as models.{policies[0]}.lr."
            yield Unread(keys, f"this run has no warm-up. In its place, {advice}")
        elif usage.gave("warmup.steps", "warmup.epochs"):
            yield Unread(keys)
        else:
            advice = f"Set warmup.steps, or for a rising learning rate models.{policies[0]}.lr_ramp_steps."
            yield Unread(keys, f"this run has no supervised warm-up. {advice}")
        yield Unread(["eval.before_warmup"])
    elif not any(settings.models[name].lora.rank for name in policies):
        ranks = [f"models.{name}.lora.rank" for name in policies]
        yield Unread(["warmup.lora_dropout"], f"all weights are trained. For LoRA, set {ranks[0]}.", ranks)

    if not job.task.reward_model:
        yield Unread(["reward_model"])
    if settings.start_from and not usage.given.resumes and usage.gave("warmup", "reward_model"):
        yield from _fork_rules(settings.start_from)


def _fork_rules(start_from: str) -> Iterator[Unread]:
    run, step = run_and_step(start_from)
    checkpoints = CheckpointStore(run)
    stage = checkpoints.name_for(step or "last").partition("-")[0]
    advice = "Start a new run, from what `raylrl export` writes or from the base model."
    if stage != "warmup":
        yield Unread(["warmup"], f"the checkpoint of start_from is past the warm-up. {advice}")
    if stage not in ("warmup", "reward_model"):
        yield Unread(["reward_model"], f"the checkpoint of start_from is past that stage. {advice}")


def _offline_rules(settings: Settings) -> Iterator[Unread]:
    algo = f"algo={settings.algo}"
    yield Unread(["loss", "distill"], f"{algo} has a loss of its own. Leave it out, or choose an RL algo.", ["algo"])
    one_update = f"{algo} makes one update in a step. Set batch.prompts and epochs."
    yield Unread(["batch.passes", "batch.minibatches"], one_update, ["algo"])
    if settings.algo == "sft":
        yield Unread(["kl"], "algo=sft has no KL term. Leave it out.", ["algo"])
    else:
        refusal = "algo=dpo reads only kl.coef, which is its beta. Leave it out."
        yield Unread(keys_of("kl", "estimator in_reward target horizon"), refusal, ["algo"])
    yield Unread(["advantage", "overlong", "retire", "ppo", "staleness", "sync", "on_judge_failure", "reward_model"])
    yield Unread(keys_of("batch", "group_size refills drop_flat max_empty_steps"))


def _advantage_rules(usage: Usage) -> Iterator[Unread]:
    settings = usage.job.settings
    advantage, algo = settings.advantage, f"algo={settings.algo}"
    if settings.algo != "ppo":
        keys = keys_of("ppo", "lam value_coef value_clip value_lr_factor max_ratio")
        if settings.algo != "reinforce_pp":
            keys.append("ppo.gamma")
        yield Unread(keys, f"{algo} does not read it. Set algo=ppo, or leave it out.", ["algo"])

    if settings.has_token_advantages:
        yield Unread(["advantage"], f"{algo} compares no groups. Leave it out, or set algo=grpo.", ["algo"])
    elif advantage.custom:
        options = ["baseline", "std", "eps", "min_std"]
        yield from _not_asked_for(usage, "advantage", advantage.custom, options)
    elif advantage.std == "none":
        refusal = "with advantage.std=none, nothing is divided by a spread. Set advantage.std, or leave it out."
        yield Unread(["advantage.eps", "advantage.min_std"], refusal, ["advantage.std", "algo"])
    if not settings.overlong.share:
        yield Unread(["overlong.penalty"], "overlong.share is 0. Set it above 0.", ["overlong.share", "algo"])


def _loss_rules(usage: Usage) -> Iterator[Unread]:
    loss, batch = usage.job.settings.loss, usage.job.settings.batch
    if loss.custom:
        yield Unread(["loss.objective"], "loss.custom takes its place. Leave one of them out.", ["loss.custom"])
        options = ["clip_high", "dual_clip"]
        if usage.gave("loss.clip"):
            stands_in_for_clip_high = not loss.clip_high and "clip_high" in _keywords(usage.job, loss.custom).named
            if not stands_in_for_clip_high:
                options.append("clip")
        yield from _not_asked_for(usage, "loss", loss.custom, options)
    elif batch.passes == 1 and batch.minibatches == 1:
        yield Unread(CLIPS)  # With one update in a step every ratio is 1, so any clip holds without being read.
    elif loss.objective == "cispo":
        keys = ["loss.dual_clip", "loss.clip"] if loss.clip_high else ["loss.dual_clip"]
        yield Unread(keys, "CISPO only caps the ratio from above. Set loss.clip_high.", ["loss.objective", "algo"])


def _not_asked_for(usage: Usage, section: str, reference: str, options: list[str]) -> Iterator[Unread]:
    """The `options` that a custom function has no argument for."""
    for option in options:
        key = f"{section}.{option}"
        if not usage.gave(key):
            continue
        keywords = _keywords(usage.job, reference)
        if not keywords.takes_any and option not in keywords.named:
            refusal = f"the function of {section}.custom does not take it. Give that an argument named {option}."
            yield Unread([key], refusal, [f"{section}.custom"])


def _keywords(job: Job, reference: str) -> Keywords:
    return Keywords.of(job.spec.functions[reference].load())


def _kl_rules(usage: Usage) -> Iterator[Unread]:
    kl, causes = usage.job.settings.kl, ["kl.coef", "algo"]
    if not kl.coef:
        refusal = "kl.coef is 0, so the run has no KL term. Set kl.coef above 0."
        yield Unread(["kl.target", "kl.horizon"], refusal, causes)
        yield Unread(["kl.estimator", "kl.in_reward"], None if usage.gave("kl.coef") else refusal, causes)
    elif not kl.target:
        yield Unread(["kl.horizon"], "the coefficient is fixed. For it to adapt, set kl.target.", ["kl.target"])


def _judge_rules(usage: Usage) -> Iterator[Unread]:
    """Any frozen model's failure counts as a judge's, and a user's own task may report one by itself."""
    job = usage.job
    if job.roles.frozen_models or not usage.has_only_our_tasks:
        return
    has_idle_judge = job.settings.has_model("judge")
    refusal = "this run calls no judge, and it does not apply to reward functions or the sandbox. Leave it out."
    yield Unread(["on_judge_failure"], None if has_idle_judge else refusal, ["task", "rubric", "reward"])


def _batch_rules(settings: Settings) -> Iterator[Unread]:
    if settings.retire.reward is None:
        yield Unread(["retire.comeback"], "no row is retired. Set retire.reward.", ["retire.reward", "algo"])
    if not settings.batch.refills:
        yield Unread(["batch.max_empty_steps"])
    if settings.distill.coef:
        refusal = "the teacher gives a gradient even where rewards are equal, so no group is dropped. Leave it out."
        yield Unread(["batch.refills", "batch.drop_flat"], refusal, ["distill.coef", "algo"])
