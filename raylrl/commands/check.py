"""`raylrl check`: what would fail, found before GPUs are paid for. It goes on after a fault, to list them all."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import yaml

from raylrl.cluster.connection import is_attached, run_on_cluster
from raylrl.cluster.nodes import free_room, inventory
from raylrl.cluster.placement import check_fit, shortfall
from raylrl.cluster.resources import Resources, pool_resources, run_resources, total_gpus
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.commands.arguments import CheckOptions
from raylrl.commands.smoke import smoke
from raylrl.config.data import TRAIN
from raylrl.config.infrastructure import RolloutSettings
from raylrl.config.overrides import Tree, merge
from raylrl.console import print_results
from raylrl.data.items import Item
from raylrl.data.order import Mixture
from raylrl.errors import RunError, UsageError
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.sources import read_sources
from raylrl.sizing.fitting import plan_for
from raylrl.sizing.memory import estimate, peak_on_cpus_gb
from raylrl.sizing.step_time import StepTime, rounded
from raylrl.store.folder import storable
from raylrl.store.output import Output
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.tasks.roles import SANDBOX
from raylrl.training.judge_trial import try_model
from raylrl.training.policy import Policy
from raylrl.training.preflight import check_columns, check_custom_functions, check_run_models
from raylrl.training.warmup import sft_batches


def planned(job: Job, options: CheckOptions, show: Callable[[str], None], rows: int = 0) -> Job:
    cluster = job.settings.cluster
    if not (plan := plan_for(job)):
        show("no role is on a GPU")
        return job
    show("\n".join(plan.table()))
    settings = job.settings
    trained = rows * (1 - settings.data.eval_fraction if settings.eval.every and not settings.data.eval else 1)
    steps = settings.steps or math.ceil((settings.epochs or 1) * trained / settings.batch.prompts)
    if plan.step and steps:
        show(_duration(steps, plan.step, plan.gpus_used))
    if cluster.gpu_memory_gb and not options.is_for_elsewhere(cluster):
        plan.check_against_found_gpus()
    if cluster.gpus or options.plan:
        file = Path(options.plan or f"{job.spec.code.name}-{cluster.gpus}gpu.yaml").expanduser()
        chosen = merge(job.asked, {"profile": job.settings.profile}, plan.changes)
        _write(file, storable(job, chosen), plan.gpus)
        show(f"to keep these sizes, run `raylrl run config={file}`")
    return job.changed(plan.changes)


def _duration(steps: int, step: StepTime, gpus: int) -> str:
    least_hours, most_hours = steps * step.least_s / 3600, steps * step.most_s / 3600
    return (
        f"about {steps} steps would take {rounded(least_hours)} to {rounded(most_hours)} hours, "
        f"or {rounded(least_hours * gpus)} to {rounded(most_hours * gpus)} GPU-hours"
    )


def report_memory(job: Job, show: Callable[[str], None]) -> None:
    for it in estimate(job):
        parts = ", ".join(f"{name} {gb:.1f}" for name, gb in it.parts.items() if gb >= 0.05)
        show(f"{it.role}, about {it.gb:.1f} GB {'on each GPU' if it.gpus else 'in each process'} ({parts})")
    if gb := peak_on_cpus_gb(job):
        show(f"the roles on CPUs, about {gb:.1f} GB together")


def _write(file: Path, settings: Tree, gpus: int) -> None:
    settings.get("cluster", {}).pop("gpus", None)  # The sizes now say how many, and the real nodes can be asked.
    text = f"# For {gpus} GPUs, by an estimate of each role's memory.\n"
    text += yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    try:
        if file.exists() and file.read_text("utf-8") != text:
            raise UsageError(f"{file} exists, and holds other settings. Name another file in plan=FILE.")
        file.write_text(text, "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot write {file}: {getattr(error, 'strerror', error)}.") from None


@dataclass
class Findings:
    faults: dict[str, RunError] = field(default_factory=dict)
    _topic: str = ""

    @contextmanager
    def about(self, topic: str) -> Iterator[None]:
        self._topic = topic
        try:
            yield
        except RunError as error:
            self.faults[topic] = error
            print_results([f"FAULT {topic}: {error}"])

    def passed(self, text: str) -> None:
        print_results([f"ok    {self._topic}: {text}"])

    def untried(self, text: str) -> None:
        print_results([f"-     {self._topic}: {text}"])


def main(job: Job, options: CheckOptions) -> None:
    items: Sequence[Item] = []
    found, resources, output = Findings(), list[Resources](), None
    with found.about("credentials"):
        found.passed(f"each of {len(job.api_keys())} key variables is set")
    with found.about("rows"):
        check_columns(job, *(sources := read_sources(job)))
        train = {it.key: it.items for it in sources if it.key.startswith(TRAIN)}
        items = Mixture(train, dict.fromkeys(train, 1))
        found.passed("; ".join(f"{len(it.items)} in {it.name}, and {it.skipped} skipped" for it in sources))
    with found.about("storage"):
        output = Output(job.settings, job.spec.code.name, may_resume=True)
        if items:
            (run := Run(job, output, {it.key: it.digest for it in sources})).find_checkpoint()
        found.passed(
            f"{output.destination} can be written" + (f", and a run starts from {run.resume_point()}" if items else "")
        )
    if "credentials" not in found.faults:
        with found.about("models"):
            check_custom_functions(job)
            check_run_models(job)
            resources = run_resources(job)
            found.passed("each one's config and tokenizer load")
    if resources and items and not any(it.raw_rows for it in sources):
        with found.about("warm-up"):
            if steps := sft_batches(job, items):
                found.passed(f"its demonstrations give {len(steps)} steps")
    if resources:
        with found.about("plan"):
            job = planned(job, options, found.passed, len(items))
            resources = run_resources(job)
        if "plan" in found.faults:  # Without their sizes, roles on GPUs have nothing to place.
            resources = [it for it in resources if not it.gpus]
        else:
            with found.about("memory"):
                report_memory(job, found.passed)
        with found.about("placement"):  # For a machine of our own, this is where it is refused.
            elsewhere = options.is_for_elsewhere(job.settings.cluster)
            work = partial(_on_cluster, job, options, found, items, resources, output)
            run_on_cluster(work, job.settings, [] if elsewhere or is_attached() else resources)
    if found.faults:
        kind = UsageError if all(isinstance(it, UsageError) for it in found.faults.values()) else RunError
        raise kind("\n".join(f"{topic}: {error}" for topic, error in found.faults.items()))


async def _on_cluster(
    job: Job,
    options: CheckOptions,
    found: Findings,
    items: Sequence[Item],
    resources: list[Resources],
    output: Output | None,
) -> None:
    settings, nodes = job.settings, inventory()
    with found.about("placement"):
        if "plan" in found.faults:
            check_fit(resources, nodes, settings)
            found.untried("the roles on GPUs have no plan")
        elif options.is_for_elsewhere(settings.cluster):
            found.untried(f"the plan claims {total_gpus(resources):g} GPUs, on a cluster other than this")
        elif check_fit(resources, nodes, settings):
            found.passed(f"there is room for {'; '.join(str(it) for it in resources if it.count)}")
        else:
            found.untried("the nodes that are known have no room, so a run will wait for others")
    if not options.smoke or found.faults:
        job = job.changed({"rollout": RolloutSettings()})  # On the driver's node, where they need no other.

    async with AsyncExitStack() as stack:
        rollouts = await stack.enter_async_context(Rollouts(job, job.roles))
        policies = [await stack.enter_async_context(Policy(it, rollouts)) for it in job.task.policies if options.smoke]
        if options.smoke and not found.faults:
            with found.about("start"):
                await rollouts.place(resources, {it.name: it.learner.place for it in policies})
                await gather_or_cancel([rollouts.start_all(), *(policy.start() for policy in policies)])
                found.passed("every role has loaded")
        is_up = options.smoke and not found.faults
        if output:
            with found.about("storage"):
                await output.check_seen_by_all_nodes()
                found.passed("every node that is up can read it and write to it")
        await _try_services(job, rollouts, found, items, is_up)
        for policy in policies if is_up else []:
            with found.about("smoke"):
                async for line in smoke(job, policy, rollouts, items):
                    found.passed(line)


async def _try_services(job: Job, rollouts: Rollouts, found: Findings, items: Sequence[Item], is_up: bool) -> None:
    """Tries the judges and the sandbox. Unless every role `is_up`, only those that cost no GPU and no new node."""
    settings, task = job.settings, job.task
    for name in job.roles.frozen_models:
        target = settings.target_of(name)
        if name != "judge" and not settings.models[target].url:
            continue
        with found.about(name):
            if is_up and target in task.policies:
                found.untried("it is the policy")
            elif not (is_up or settings.models[target].url or _is_free(target, job)):
                found.untried("it would need a GPU or a node, which `check --smoke` takes")
            else:
                found.passed(await try_model(job, name, rollouts, items))
    if job.roles.uses_sandbox:
        with found.about("sandbox"):
            if is_up or _is_free(SANDBOX, job):
                await rollouts.start(SANDBOX)
                found.passed("it ran a trial program" + (" unconfined" if settings.sandbox.unconfined else ""))
            else:
                found.untried("it would need a node, which `check --smoke` takes")


def _is_free(pool: str, job: Job) -> bool:
    required = pool_resources(job.settings, pool)
    return pool not in job.task.policies and not required.gpus and not shortfall([required], free_room())
