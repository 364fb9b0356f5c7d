"""The driver's pools: one for each model that a task calls, and one for the sandbox. Each starts on first use."""

from collections import Counter
from collections.abc import Collection

from raylrl.cluster.cards import Cards
from raylrl.cluster.jobs import model_credentials
from raylrl.cluster.pool import Pool
from raylrl.cluster.replica import Service
from raylrl.cluster.resources import SANDBOX, pool_resources
from raylrl.config.models import ModelSettings
from raylrl.errors import RunError
from raylrl.models.files import is_reward_model
from raylrl.rollout.pool_client import Roster
from raylrl.tasks.job import Job

ENGINES = {  # By the setting models.NAME.engine. Each is a subclass of raylrl.actors.engine.Engine.
    "vllm": "raylrl.actors.vllm_engine:VllmEngine",
    "transformers": "raylrl.actors.transformers.engine:TransformersEngine",
}
SCORER_SLOTS = 2  # One call at work, and one ready to follow it.


class ModelPools:
    def __init__(self, job: Job, trained: Collection[str] = (), *, waits_out_outages: bool = False) -> None:
        """The engines of `trained` models serve only weights that a learner has sent."""
        self._task, self._settings, self._api_keys = job.task, job.settings.shared(), job.api_keys()
        self._scorers = job.scorers
        self._trained, self._waits_out_outages = trained, waits_out_outages
        self._untrained: set[str] = set()
        self._errors: dict[str, Exception] = {}
        self.running: dict[str, Pool] = {}
        self.cards = Cards(job, trained)
        self.are_kept = False
        """Whether they have outlasted a failed learner, and so lie where they leave room for its successor."""

    def get(self, name: str) -> Pool | None:
        """Starts the pool if it is not running. None for an untrained reward model, and until its cards come."""
        if name in self.running or name in self._untrained:
            return self.running.get(name)
        if name == self._task.reward_model and not is_reward_model(self._settings.models[name]):
            self._untrained.add(name)
            return None
        if not self.cards.are_ready_for(name):
            return None
        service, seats = self.service(name), self.cards.seats_of(name)
        size = service.resources.count if service.resources else 1
        self.running[name] = Pool(service, size, self._settings, seats, self.cards.turns)
        return self.running[name]

    def set_demand(self, demand: Counter[str]) -> None:
        """Tells each pool its load, and starts any that a worker waits for. That worker gets the error if it cannot."""
        for name in {*demand, *self.running} - self._errors.keys():
            try:
                if pool := self.get(name):
                    pool.set_demand(demand[name])
            except Exception as error:
                self._errors[name] = error if isinstance(error, RunError) else RunError(f"Cannot start {name}: {error}")

    def offer_turn(self, waiting: Collection[tuple[str, int]]) -> None:
        """`waiting` has a pool and a step wherever an episode of that step waits for that pool."""
        newest_first = sorted(waiting, key=lambda it: (-it[1], it[0]))
        pools = ((self.running.get(name), step) for name, step in newest_first)
        try:
            self.cards.turns.offer({pool: step for pool, step in pools if pool and pool.seats})
        except RunError as error:
            if self._trained:  # A run's supervisor hears of it, and starts the run again.
                raise
            for pool in (it for it in self.running.values() if it.seats):
                pool.stop(error)

    def stop(self, name: str) -> None:
        """It starts again on its next use."""
        self._untrained.discard(name)
        self._errors.pop(name, None)
        if name in self.running:
            self.running.pop(name).stop()

    def stop_all(self) -> None:
        for name in list(self.running):
            self.stop(name)
        self.cards.release()

    async def ready_for_restart(self) -> bool:
        """Readies them for new learners and rollout workers. Returns False if they must start anew too."""
        for name in [it for it in self.running if it != SANDBOX and self._settings.models[it].url]:
            self.stop(name)  # A client starts in a moment, and would go on paying for the calls of dead workers.
        self.are_kept = await self.cards.turns.can_go_on()
        return self.are_kept

    def set_model(self, name: str, model: ModelSettings) -> None:
        """Stops the pool, whose next replicas then start from `model`."""
        if self.are_kept and model == self._settings.models[name]:
            return
        self._settings = self._settings.model_copy(update={"models": self._settings.models | {name: model}})
        self.stop(name)

    def roster(self) -> Roster:
        roster: Roster = {**dict.fromkeys(self._untrained), **self._errors}
        for name, pool in self.running.items():
            try:
                roster[name] = pool.serving()
            except Exception as error:  # The workers that wait for this pool raise it in their turn.
                roster[name] = error
        return roster

    def service(self, name: str) -> Service:
        settings = self._settings
        resources, credentials = pool_resources(settings, name), model_credentials(settings)
        if name == SANDBOX:
            path = "raylrl.actors.sandbox:SandboxService"
            return Service("The sandbox", path, (settings,), resources, slots=settings.sandbox.concurrency)
        model = settings.models[name]
        if model.url:  # It stays on the driver's node, as it writes verdicts into the run folder.
            path = "raylrl.actors.remote.model:RemoteModel"
            arguments = name, settings, self._api_keys.get(name), self._waits_out_outages
            return Service(f"The client of {name}", path, arguments, slots=model.concurrency)
        if name in self._scorers:
            path = "raylrl.actors.scorer:ScorerService"
            return Service(f"The scorer {name}", path, (name, settings), resources, credentials, SCORER_SLOTS)
        return Service(
            role=f"The {model.engine_name} engine of {name}",
            import_path=ENGINES[model.engine_name],
            arguments=(name, settings, name in self._trained),
            resources=resources,
            environment=credentials,
            slots=model.sequences_at_once,
            needs_weights=name in self._trained,
        )
