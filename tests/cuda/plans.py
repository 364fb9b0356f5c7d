"""Learn2Ask's default plans, for its own models at their full size."""

from raylrl.commands.arguments import load_job
from raylrl.sizing.capacity import allocated_gb_per_rank
from raylrl.sizing.fitting import plan_for

HOST_GB_PER_CARD = 128


def hardware_words(machine):
    card_gb = round(machine.card.gb, 2)
    host_gb = HOST_GB_PER_CARD * machine.count
    return [f"gpus={machine.count}", f"gpu_memory_gb={card_gb}", f"host_memory_gb={host_gb}"]


def default_words(machine, model_folder):
    """The profile follows from the machine. `model_folder` gives the stand-in for a model on the hub."""
    words = ["task=learn2ask", *hardware_words(machine)]
    named = load_job(words, lambda: 0).settings.models
    return [*words, *(f"models.{name}.path={model_folder(named[name].path)}" for name in ("policy", "judge"))]


def planned(words):
    """The settings under the plan, and the GB that the plan gives each role on each of its cards."""
    job = load_job(words, lambda: 0)
    plan = plan_for(job)
    print("\n".join(plan.table_lines()))
    allowed_gb = {str(role): allocated_gb_per_rank(role, plan.capacities[str(role)]) for role in plan.roles}
    return job.with_settings(plan.planned_settings).settings, allowed_gb
