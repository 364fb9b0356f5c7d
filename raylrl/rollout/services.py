"""The service that a name stands for: an engine, a scorer, a remote model's client or the sandbox."""

from collections.abc import Collection
from dataclasses import dataclass, field

from raylrl.cluster.claims import SANDBOX, pool_claim
from raylrl.config.settings import Settings
from raylrl.rollout.member import Service

ENGINES = {
    "vllm": "raylrl.actors.vllm_engine:VllmEngine",
    "transformers": "raylrl.actors.transformers_engine:TransformersEngine",
}
SCORER_SLOTS = 2  # One call at work, and one ready to follow it.


@dataclass(frozen=True)
class Services:
    trained: Collection[str] = ()
    scorers: Collection[str] = ()
    api_keys: dict[str, str] = field(default_factory=dict, repr=False)
    keys_for_models: dict[str, str] = field(default_factory=dict, repr=False)
    waits_out_outages: bool = False

    def of(self, name: str, settings: Settings) -> Service:
        claim, keys = pool_claim(settings, name), self.keys_for_models
        if name == SANDBOX:
            path = "raylrl.actors.sandbox:SandboxService"
            return Service("The sandbox", path, (settings,), claim, slots=settings.sandbox.concurrency)
        model = settings.models[name]
        if model.url:  # It stays beside the driver, as it writes verdicts into the run folder.
            path = "raylrl.actors.remote.model:RemoteModel"
            arguments = name, settings, self.api_keys.get(name), self.waits_out_outages
            return Service(f"The client of {name}", path, arguments, slots=model.concurrency)
        if name in self.scorers:
            path = "raylrl.actors.scorer:ScorerService"
            return Service(f"The scorer {name}", path, (name, settings), claim, keys, SCORER_SLOTS)
        return Service(
            role=f"The {model.engine_name} engine of {name}",
            import_path=ENGINES[model.engine_name],
            arguments=(name, settings, name in self.trained),
            claim=claim,
            keys=keys,
            slots=model.sequences_at_once,
            needs_weights=name in self.trained,
        )
