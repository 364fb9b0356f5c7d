"""Refuses a run of a built-in task in which no reply could ever be better than the others of its group."""

from raylrl.commands.effects.usage import Usage
from raylrl.config.given import value_at
from raylrl.config.settings import Settings
from raylrl.errors import UsageError


def check_can_learn(usage: Usage) -> None:
    """A user's own task may form its groups, and sample them, in any way."""
    settings = usage.job.settings
    if not usage.trains or not usage.has_only_our_tasks:
        return
    need = _need_for_unequal_rewards(settings)
    if need is None:
        return
    if settings.batch.group_size == 1 and not _began_with(usage, "batch.group_size", 1):
        raise UsageError(f"With batch.group_size=1 this run would learn nothing: {need}. Set it to 2 or more.")

    greedy = {}
    for name in usage.job.task.policies:
        sampling = settings.models[name].sampling
        if sampling.temperature == 0:
            greedy[f"models.{name}.sampling.temperature"] = 0
        elif sampling.top_k == 1:
            greedy[f"models.{name}.sampling.top_k"] = 1
        else:
            return
    if all(_began_with(usage, key, value) for key, value in greedy.items()):
        return
    words = " and ".join(f"{key}={value}" for key, value in greedy.items())
    raise UsageError(
        f"With {words} this run would learn nothing: a row's replies would be copies, and {need}. "
        "Raise it. For a greedy evaluation, set eval.sampling.temperature=0."
    )


def _need_for_unequal_rewards(settings: Settings) -> str | None:
    """Why the run learns only from groups whose rewards differ. None if it has another source of gradient."""
    if settings.is_offline or settings.steps == 0 or settings.distill.coef:
        return None
    if settings.batch.drop_flat or settings.batch.refills:
        key = "batch.drop_flat" if settings.batch.drop_flat else "batch.refills"
        return f"{key} drops each group whose rewards are all equal"
    if settings.has_token_advantages or settings.advantage.custom or settings.loss.custom:
        return None
    return f"algo={settings.algo} learns from how a row's replies differ, where algo=ppo needs only one"


def _began_with(usage: Usage, key: str, value: int) -> bool:
    """A stored run goes on as it began."""
    return usage.given.resumes and value_at(usage.given.stored, key.split(".")) == value
