"""What each role claims from the cluster."""

from collections.abc import Iterable

from raylrl.config.settings import Settings

# Roles without a GPU take turns on the same cores, so they claim a token share, and all fit a two-core node.
CPUS_PER_ROLE = 0.1


def role_resources(gpus: float) -> dict[str, float]:
    return {"CPU": max(gpus, CPUS_PER_ROLE), "GPU": gpus}


def gpus_by_role(settings: Settings, hosted: Iterable[str], trained: Iterable[str]) -> dict[str, float]:
    models = settings.models
    claims = {f"{it} engines": models[it].gpus * models[it].tensor_parallel * models[it].min_replicas for it in hosted}
    claims |= {f"{it} learner": models[it].learner.gpus * models[it].learner.workers for it in trained}
    return {role: gpus for role, gpus in claims.items() if gpus}
