"""Signs that training is going nowhere. One that lasts gives a warning, and then stops the run with a diagnosis."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RunError
from raylrl.records import Episode, training_reward
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import RunState


class Guards:
    """The guards of one stage, which has `steps` in all. They go on from the streaks in `state`."""

    def __init__(
        self, settings: Settings, state: RunState, steps: int, checkpoints: CheckpointStore | None = None
    ) -> None:
        self._settings, self._guards, self._steps, self._checkpoints = settings, settings.guards, steps, checkpoints
        self.first_entropies, self._streaks = dict(state.first_entropies), dict(state.streaks)
        self._diagnoses: dict[str, str] = {}

    @property
    def state(self) -> dict[str, Any]:
        """The fields of `RunState` that a restart needs, to go on counting."""
        return {"first_entropies": self.first_entropies, "streaks": self._streaks}

    def update(self, metrics: Mapping[str, float | None], episodes: Sequence[Episode] = ()) -> None:
        """Call it once for each step. It counts for how many steps in a row each sign has shown."""
        entropies = {name: it for name in self._settings.models if (it := metrics.get(f"{name}/entropy_sampled"))}
        self.first_entropies = entropies | self.first_entropies
        self._diagnoses = dict(self._signs(metrics, episodes))
        self._streaks = {sign: self._streaks.get(sign, 0) + 1 for sign in self._diagnoses}

    def check(self) -> None:
        """Warns or raises, if a sign of the last `update` has lasted."""
        for sign, diagnosis in self._diagnoses.items():
            message = f"For {self._streaks[sign]} steps, {sign}. {diagnosis}"
            if 0 < self._guards.stop_steps <= self._streaks[sign]:
                healthy = self._checkpoints and self._checkpoints.last_healthy()
                kept = f" Checkpoint {healthy}, from before any such sign, is kept." if healthy else ""
                raise RunError(f"{message} To go on regardless, set guards.stop_steps=0.{kept}")
            if self._streaks[sign] == min(self._guards.warn_steps, self._steps):
                say(message)

    def _signs(self, metrics: Mapping[str, float | None], episodes: Sequence[Episode]) -> Iterator[tuple[str, str]]:
        """Each sign of trouble that shows in this step, and its diagnosis."""
        for name in self._settings.models:
            if metrics.get(f"{name}/nonfinite_updates"):
                yield (
                    f"the gradient of {name} has not been finite, and its updates were skipped",
                    "Lower the learning rate, or check the size of the rewards.",
                )
            if (gap := metrics.get(f"{name}/logprob_gap") or 0) > (self._guards.max_logprob_gap or gap):
                yield (
                    f"the sampler's log-probs for {name} have been far from the learner's",
                    f"The gap is {gap:.3g}, and guards.max_logprob_gap is {self._guards.max_logprob_gap:g}. If "
                    f"{name}/sync_gap is small, lower staleness, sync.every or the learning rate; if not, compare the "
                    "engine's dtype and kernels with the learner's.",
                )
            entropy, first = metrics.get(f"{name}/entropy_sampled"), self.first_entropies.get(name, 0)
            if entropy is not None and entropy < self._guards.min_entropy_share * first:
                yield (
                    f"the entropy of {name} has stayed collapsed",
                    f"It is {entropy:.3g}, and began at {first:.3g}, so the model no longer explores. Lower the "
                    "learning rate, or raise kl.coef or loss.entropy_coef.",
                )
        if episodes and not (self._settings.distill.coef or self._has_signal(episodes)):
            yield (
                "rewards have had no signal",
                "Replies that are compared got equal rewards, or none. The rows are too easy or too hard, or the "
                "reward cannot tell replies apart. A group needs at least two scored replies.",
            )

    def _has_signal(self, episodes: Sequence[Episode]) -> bool:
        """By rewards, not advantages: KL and value heads give those to replies that all score alike."""
        first: dict[object, float] = {}
        for episode, reply in ((it, reply) for it in episodes for reply in it.replies if reply.reward is not None):
            peers = reply.model if self._settings.has_token_advantages else (episode.id, reply.model, reply.group)
            value = training_reward(reply)
            if first.setdefault(peers, value) != value:
                return True
        return self._settings.has_token_advantages and sum(len(it.replies) for it in episodes) == len(first) > 0
