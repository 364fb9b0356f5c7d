"""`raylrl check`: what would fail, found before GPUs are paid for. It goes on after a fault, to list them all."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from raylrl.cluster.claims import SANDBOX, Claim, pool_claim, total_gpus
from raylrl.cluster.connection import is_attached, run_on_cluster
from raylrl.cluster.fit import shortfall
from raylrl.cluster.nodes import free_room, inventory
from raylrl.cluster.room import check_fit
from raylrl.commands.check_options import CheckOptions
from raylrl.commands.plan import planned, report_memory
from raylrl.config.settings import RolloutSettings
from raylrl.console import put_results
from raylrl.data.items import Item
from raylrl.errors import RunError, UsageError
from raylrl.job import Job
from raylrl.report.output import Output
from raylrl.rollout.rollouts import Rollouts
from raylrl.stages.dataset import read_sources
from raylrl.stages.history import History
from raylrl.stages.judge_trial import try_judge, try_model
from raylrl.stages.placement import place
from raylrl.stages.policy import Policy
from raylrl.stages.preflight import check_columns, check_run_models, run_claims
from raylrl.stages.smoke import smoke
from raylrl.stages.warmup import warmup_steps
from raylrl.waiting import all_of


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
            put_results([f"FAULT {topic}: {error}"])

    def passed(self, text: str) -> None:
        put_results([f"ok    {self._topic}: {text}"])

    def untried(self, text: str) -> None:
        put_results([f"-     {self._topic}: {text}"])


def main(job: Job, options: CheckOptions) -> None:
    items: Sequence[Item] = []
    found, claims, output = Findings(), list[Claim](), None
    with found.about("credentials"):
        found.passed(f"each of {len(job.api_keys())} key variables is set")
    with found.about("rows"):
        train, *_ = sources = read_sources(job)
        check_columns(job, train)
        items = train.items
        found.passed("; ".join(f"{len(it.items)} in {it.name}, and {it.skipped} skipped" for it in sources))
    with found.about("storage"):
        output = Output(job.settings, job.spec.code.name, may_resume=True)
        if items:
            (history := History(job, output, sources)).read()
        found.passed(
            f"{output.place} can be written" + (f", and a run starts from {history.reached()}" if items else "")
        )
    if "credentials" not in found.faults:
        with found.about("models"):
            check_run_models(job)
            claims = run_claims(job)
            found.passed("each one's config and tokenizer load")
    if claims and items and not any(job.task.is_raw(it.row) for it in items):
        with found.about("warm-up"):
            if steps := warmup_steps(job, items):
                found.passed(f"its demonstrations give {len(steps)} steps")
    if claims:
        with found.about("plan"):
            job = planned(job, options, found.passed)
            claims = run_claims(job)
        if "plan" in found.faults:  # Without their sizes, roles on GPUs have nothing to place.
            claims = [it for it in claims if not it.gpus]
        else:
            with found.about("memory"):
                report_memory(job, found.passed)
        with found.about("placement"):  # For a machine of our own, this is where it is refused.
            elsewhere = options.is_for_elsewhere(job.settings.cluster)
            work = partial(_on_cluster, job, options, found, items, claims, output)
            run_on_cluster(work, job.settings, [] if elsewhere or is_attached() else claims)
    if found.faults:
        kind = UsageError if all(isinstance(it, UsageError) for it in found.faults.values()) else RunError
        raise kind("\n".join(f"{topic}: {error}" for topic, error in found.faults.items()))


async def _on_cluster(
    job: Job, options: CheckOptions, found: Findings, items: Sequence[Item], claims: list[Claim], output: Output | None
) -> None:
    settings, nodes = job.settings, inventory()
    with found.about("placement"):
        if "plan" in found.faults:
            check_fit(claims, nodes, settings)
            found.untried("the roles on GPUs have no plan")
        elif options.is_for_elsewhere(settings.cluster):
            found.untried(f"the plan claims {total_gpus(claims):g} GPUs, on a cluster other than this")
        elif check_fit(claims, nodes, settings):
            found.passed(f"there is room for {'; '.join(map(str, claims))}")
        else:
            found.untried("the nodes that are known have no room, so a run will wait for others")
    if not options.smoke or found.faults:
        job = job.changed({"rollout": RolloutSettings()})  # Beside us, where they need no node.

    async with AsyncExitStack() as stack:
        rollouts = await stack.enter_async_context(Rollouts(job, trained=job.task.policies))
        policies = [await stack.enter_async_context(Policy(it, job)) for it in job.task.policies if options.smoke]
        if options.smoke and not found.faults:
            with found.about("start"):
                await place(job, claims, rollouts, policies)
                await all_of([rollouts.open_all(), *(policy.start(rollouts) for policy in policies)])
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
    """Unless all is up, only those that cost no GPU and no new node."""
    settings, task = job.settings, job.task
    for name in (it for it in task.frozen_models() if it == "judge" or settings.models[settings.target_of(it)].url):
        target = settings.target_of(name)
        with found.about(name):
            if is_up and target in task.policies:
                found.untried("it is the policy")
            elif not (is_up or settings.models[target].url or _is_free(target, job)):
                found.untried("it would need a GPU or a node, which `check --smoke` takes")
            else:
                found.passed(await (try_judge(job, rollouts, items) if name == "judge" else try_model(name, rollouts)))
    if task.uses_sandbox:
        with found.about("sandbox"):
            if is_up or _is_free(SANDBOX, job):
                await rollouts.replicas(SANDBOX)
                found.passed("it ran a trial program" + (" unconfined" if settings.sandbox.unconfined else ""))
            else:
                found.untried("it would need a node, which `check --smoke` takes")


def _is_free(pool: str, job: Job) -> bool:
    claim = pool_claim(job.settings, pool)
    return pool not in job.task.policies and not claim.gpus and not shortfall([claim], free_room())
