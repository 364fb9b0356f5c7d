"""A run's checkpoints/ folder. A checkpoint exists from the moment that its manifest does."""

from collections import defaultdict

from raylrl.checkpoints.manifest import FILE, Manifest, RunState, position_of
from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.storage import store_at, within


class Shelf:
    def __init__(self, run: str) -> None:
        self.place = within(run, "checkpoints")
        self._store = store_at(self.place)
        self._states: dict[str, RunState | None] = {}

    def names(self) -> list[str]:
        """Those that were committed, oldest first."""
        return [name for name, files in self._files().items() if FILE in files]

    def open(self, name: str) -> Manifest:
        """Raises `DamagedCheckpoint` unless each of its files is there, at its full size."""
        manifest, sizes = self._manifest(name), self._store.sizes(name)
        for model, part in ((model, part) for model, saved in manifest.models.items() for part in saved.parts):
            if (size := sizes.get(f"{model}/{part.file}")) != part.size:
                fault = "is missing" if size is None else f"has {size} of its {part.size} bytes"
                raise DamagedCheckpoint(f"{model}/{part.file} {fault}")
        return manifest

    def latest(self, damaged: dict[str, str] | None = None) -> Manifest | None:
        """The last complete one. `damaged` has the faults that were found in loading others."""
        faults = []
        for name in reversed(self.names()):
            try:
                if damaged and name in damaged:
                    raise DamagedCheckpoint(damaged[name])
                manifest = self.open(name)
            except DamagedCheckpoint as error:
                faults.append(f"Checkpoint {name} is damaged: {error}.")
            else:
                for fault in faults:
                    say(f"{fault} It is passed over.")
                return manifest
        if faults:
            raise UsageError(f"{' '.join(faults)} {self.place} has no other. Restore it, or choose another output.")
        return None

    def best(self) -> tuple[str, float] | None:
        """The one with the highest `eval/reward`, and that reward. Of equals, the earliest."""
        rewards = ((name, it.reward) for name in self.names() if (it := self._state_of(name)))
        return max(((name, it) for name, it in rewards if it is not None), key=lambda it: it[1], default=None)

    def last_healthy(self) -> str | None:
        """The last one that no guard had a sign against."""
        return next((name for name in reversed(self.names()) if (it := self._state_of(name)) and not it.streaks), None)

    def folder_of(self, name: str, model: str) -> str:
        return within(self.place, name, model)

    def commit(self, manifest: Manifest) -> None:
        self._store.write(f"{manifest.state.name}/{FILE}", manifest.model_dump_json().encode())
        self._states[manifest.state.name] = manifest.state

    def prune(self, keep: int) -> None:
        """Leaves the last so many, the best, and the last healthy one, which a run that collapses must go back to."""
        best = self.best()
        self._remove_all_but([*self.names()[-keep:], *filter(None, [best and best[0], self.last_healthy()])])

    def clear_after(self, name: str | None) -> None:
        """Removes the unfinished ones, and any that come after `name`."""
        names = self.names()
        self._remove_all_but(names[: names.index(name) + 1] if name else [])

    def clear_unfinished(self) -> None:
        self._remove_all_but(self.names())

    def _remove_all_but(self, kept: list[str]) -> None:
        for name, files in self._files().items():
            if name not in kept:  # The manifest goes first, so that a half-removed one counts as unfinished.
                self._store.remove(*(f"{name}/{file}" for file in sorted(files, key=lambda it: it != FILE)))
                self._states.pop(name, None)

    def _files(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name, _, file in (path.partition("/") for path in self._store.sizes()):
            if file and position_of(name):
                found[name].append(file)
        return {name: found[name] for name in sorted(found, key=lambda it: position_of(it) or ())}

    def _manifest(self, name: str) -> Manifest:
        manifest = Manifest.parse(self._store.read(f"{name}/{FILE}"), within(self.place, name))
        if manifest.state.name != name:
            raise DamagedCheckpoint(f"it was written as {manifest.state.name}, and must have that name")
        return manifest

    def _state_of(self, name: str) -> RunState | None:
        if name not in self._states:
            try:
                self._states[name] = self.open(name).state
            except DamagedCheckpoint:
                self._states[name] = None
        return self._states[name]
