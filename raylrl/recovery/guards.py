"""Signs that training is going nowhere. One that lasts gives a warning, and then stops the run with a diagnosis."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.errors import RunError
from raylrl.records import Episode, return_of

Figures = Mapping[str, float | None]


class Guards:
    def __init__(self, settings: Settings, first_entropies: Mapping[str, float], streaks: Mapping[str, int]) -> None:
        self._settings, self._guards = settings, settings.guards
        self.first_entropies = dict(first_entropies)
        self._streaks: Counter[str] = Counter(streaks)

    def check(self, figures: Figures, episodes: Sequence[Episode] = (), *, steps: int) -> None:
        """Call it once for each step of any stage, which has `steps` in all."""
        signs = dict(self._signs(figures, episodes))
        self._streaks = Counter(self.streaks_after(figures, episodes))
        for sign, count in self._streaks.items():
            if 0 < self._guards.stop_steps <= count:
                advice = "To go on regardless, set guards.stop_steps=0."
                raise RunError(f"For {count} steps, {sign}. {signs[sign]} {advice}")
            if count == min(self._guards.warn_steps, steps):
                say(f"For {count} steps, {sign}. {signs[sign]}")

    def streaks_after(self, figures: Figures, episodes: Sequence[Episode]) -> dict[str, int]:
        """For how many steps in a row each sign has shown, with this one."""
        return {sign: self._streaks[sign] + 1 for sign, _ in self._signs(figures, episodes)}

    def note_entropies(self, figures: Figures) -> dict[str, float]:
        found = {name: it for name in self._settings.models if (it := figures.get(f"{name}/entropy_sampled"))}
        self.first_entropies = found | self.first_entropies
        return self.first_entropies

    def _signs(self, figures: Figures, episodes: Sequence[Episode]) -> Iterator[tuple[str, str]]:
        """Each that shows in this step, and its diagnosis."""
        for name in self._settings.models:
            if figures.get(f"{name}/nonfinite_updates"):
                yield (
                    f"the gradient of {name} has not been finite, and its updates were skipped",
                    "Lower the learning rate, or check the size of the rewards.",
                )
            if (gap := figures.get(f"{name}/logprob_gap") or 0) > (self._guards.max_logprob_gap or gap):
                yield (
                    f"the sampler's log-probs for {name} have been far from the learner's",
                    f"The gap is {gap:.3g}, and guards.max_logprob_gap is {self._guards.max_logprob_gap:g}. If "
                    f"{name}/sync_gap is small, lower staleness, sync.every or the learning rate; if not, compare the "
                    "engine's dtype and kernels with the learner's.",
                )
            entropy, first = figures.get(f"{name}/entropy_sampled"), self.first_entropies.get(name, 0)
            if entropy is not None and entropy < self._guards.min_entropy_share * first:
                yield (
                    f"the entropy of {name} has stayed collapsed",
                    f"It is {entropy:.3g}, and began at {first:.3g}, so the model no longer explores. Lower the "
                    "learning rate, or raise kl.coef or loss.entropy_coef.",
                )
        if episodes and not self._has_signal(episodes):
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
            value = return_of(reply)
            if first.setdefault(peers, value) != value:
                return True
        return self._settings.has_token_advantages and sum(len(it.replies) for it in episodes) == len(first) > 0
