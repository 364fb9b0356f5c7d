"""Stops a command that would run the code, or call the servers, that only an untrusted run's folder names."""

from collections.abc import Iterable
from pathlib import Path

from raylrl.config.kinds import leaves
from raylrl.config.overrides import Tree
from raylrl.config.secrets import without_password
from raylrl.config.settings import Settings
from raylrl.filesystem import is_url
from raylrl.store.folder import stored_settings
from raylrl.store.saved_run import SavedRun, run_and_step
from raylrl.store.stored_command import StoredCommand
from raylrl.store.trust import RUNS_A_TASK, Hazard, hazards, likely_hazards, refusal


def check_trusted(run: StoredCommand, taken: Iterable[Hazard], own: Tree) -> None:
    """`taken` are the hazards that the command has from `run`, and `own` is what the user set for that command."""
    if untrusted := _untrusted(run, taken, own):
        raise refusal(run.path, untrusted)


def check_tasks_are_trusted(run: StoredCommand, asked: Tree, own: Tree) -> None:
    """Call it before any task that `asked` names is loaded, as loading a file runs it."""
    untrusted = _untrusted(run, beyond(likely_hazards(asked), likely_hazards(own)), own)
    if any(hazard.effect == RUNS_A_TASK for hazard in untrusted):
        raise refusal(run.path, untrusted)


def beyond(found: Iterable[Hazard], known: list[Hazard]) -> list[Hazard]:
    return [hazard for hazard in dict.fromkeys(found) if hazard not in known]


def texts_in(tree: Tree) -> set[tuple[str, str]]:
    """Each value, and each part of one between commas, with its key."""
    found = set()
    for leaf in leaves(tree, Settings):
        for text in (str(leaf.value), *str(leaf.value).split(",")):
            found.add((leaf.key, text.strip()))
    return found


def _untrusted(run: StoredCommand, taken: Iterable[Hazard], own: Tree) -> list[Hazard]:
    if run.is_trusted:
        return []
    parent = _parent_of_resubmitted_fork(run, own)
    if parent is None:
        return list(taken)
    of_parent = {(key, parent.directory / text) for key, text in texts_in(parent.asked())}
    others = beyond(taken, hazards(parent.asked()))
    return [hazard for hazard in others if (hazard.key, parent.directory / hazard.value) not in of_parent]


def _parent_of_resubmitted_fork(run: StoredCommand, own: Tree) -> StoredCommand | None:
    """The run that `own` forks, if `run` is what that same command wrote before, in this very place.

    A fork's command does not repeat its parent's code, and may come back on a node that has no record of trust. It then
    goes on with what both the parent and its own output name. Neither folder is believed alone.
    """
    output, start_from = str(own.get("output") or ""), str(own.get("start_from") or "")
    for key, text in (("output", output), ("start_from", start_from)):
        if not text or run.settings.get(key) != without_password(text):
            return None
    if not is_url(output) and str((run.directory / Path(output).expanduser()).resolve()) != run.path:
        return None
    place = run_and_step(start_from)[0]
    if not stored_settings(place):
        return None
    parent = SavedRun(place).command()
    return None if parent.config_yaml == run.config_yaml else parent
