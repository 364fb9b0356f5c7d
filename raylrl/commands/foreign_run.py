"""Stops a command that would run code, or call a server, that only an untrusted run's folder names.

A command that resumes, forks or rescores a run takes settings from the run's folder, which someone else may have
written. A *hazard* is a setting that runs code, or that sends something to another machine. A run is *trusted* if this
user made it, or has named it in `raylrl trust`. A *fork* is a new run that starts from another's checkpoint.

A `StoredCommand` is what a run's folder records of the command that made it: all its `settings`, those that its user
gave (`user_settings()`), the `working_directory` that it was started in, and the bytes of its file `config_yaml`.
"""

from collections.abc import Iterable
from pathlib import Path

from raylrl.config.kinds import setting_leaves
from raylrl.config.overrides import SettingsTree
from raylrl.config.secrets import mask_url_secrets
from raylrl.config.settings import Settings
from raylrl.filesystem import is_url
from raylrl.store.folder import stored_settings
from raylrl.store.saved_run import SavedRun, parse_run_and_step
from raylrl.store.stored_command import StoredCommand
from raylrl.store.trust import RUNS_A_TASK, Hazard, find_hazards, find_likely_hazards, untrusted_run_error


def check_trusted(run: StoredCommand, inherited_hazards: Iterable[Hazard], user_settings: SettingsTree) -> None:
    """Raises if the command has taken any hazard from `run`, and `run` is not trusted.

    `user_settings` are those that the user gave for this command. There is one exception, for a fork whose own command
    is submitted again: see `_parent_of_resubmitted_fork`.
    """
    untrusted = _untrusted_hazards(run, inherited_hazards, user_settings)
    if untrusted:
        raise untrusted_run_error(run.path, untrusted)  # This error lists the hazards, and says how to trust the run.


def check_tasks_are_trusted(run: StoredCommand, all_settings: SettingsTree, user_settings: SettingsTree) -> None:
    """Raises if `all_settings` name a task's file that the user did not name, and `run` is not trusted.

    Call this before any of those tasks is loaded, as loading a file runs it. The exception in `check_trusted` applies.
    """
    # The task cannot yet say which of its settings name code, so `find_likely_hazards` also goes by how a value looks.
    inherited_hazards = hazards_not_in(find_likely_hazards(all_settings), find_likely_hazards(user_settings))
    untrusted = _untrusted_hazards(run, inherited_hazards, user_settings)
    # The other hazards can wait for `check_trusted`, once the tasks are loaded. But an error lists them all.
    if any(hazard.effect == RUNS_A_TASK for hazard in untrusted):
        raise untrusted_run_error(run.path, untrusted)


def hazards_not_in(candidates: Iterable[Hazard], known_hazards: list[Hazard]) -> list[Hazard]:
    """Returns the candidates that are not among `known_hazards`, in order and each once."""
    new_hazards = []
    for hazard in candidates:
        if hazard not in known_hazards and hazard not in new_hazards:
            new_hazards.append(hazard)
    return new_hazards


def key_and_text_pairs(settings: SettingsTree) -> set[tuple[str, str]]:
    """Returns each setting's dotted key paired with its value as text, and with each part of that between commas.

    For example, `reward=a,b` gives ("reward", "a,b"), ("reward", "a") and ("reward", "b").
    """
    keys_and_texts = set()
    for setting in setting_leaves(settings, Settings):
        whole_text = str(setting.value)
        for text in [whole_text, *whole_text.split(",")]:
            keys_and_texts.add((setting.key, text.strip()))
    return keys_and_texts


def _untrusted_hazards(
    run: StoredCommand, inherited_hazards: Iterable[Hazard], user_settings: SettingsTree
) -> list[Hazard]:
    """Returns the `inherited_hazards` that the command may not use, because the user has not trusted them."""
    if run.is_trusted_by_this_user:
        return []
    parent = _parent_of_resubmitted_fork(run, user_settings)
    if parent is None:
        return list(inherited_hazards)

    # The fork may have stored as an absolute path what its parent stored as a relative one. So values are also
    # compared as paths from the parent's working directory.
    parents_paths = {(key, parent.working_directory / text) for key, text in key_and_text_pairs(parent.user_settings())}
    untrusted = []
    for hazard in hazards_not_in(inherited_hazards, find_hazards(parent.user_settings())):
        if (hazard.key, parent.working_directory / hazard.value) not in parents_paths:
            untrusted.append(hazard)
    return untrusted


def _parent_of_resubmitted_fork(run: StoredCommand, user_settings: SettingsTree) -> StoredCommand | None:
    """Returns the parent of the fork `run`, if this command is the one that created `run`. Otherwise returns None.

    A fork's command, such as `start_from=PARENT@100 output=FORK`, inherits its task's code from the parent. If that
    command is submitted again to resume the fork, it may land on another node, whose home folder does not record that
    this user made the fork. The command may then use a hazard only if the folders of both parent and fork name it.

    The parent need not be trusted, as such a node has no record of it either. So someone who can write to both folders
    can have their code run. docs/commands.md tells users to give a fork an output that only they can write to.
    """
    output = str(user_settings.get("output") or "")
    start_from = str(user_settings.get("start_from") or "")
    if not output or run.settings.get("output") != mask_url_secrets(output):
        return None
    if not start_from or run.settings.get("start_from") != mask_url_secrets(start_from):
        return None
    if not is_url(output):  # A local run must still be in the folder in which it was created.
        original_folder = (run.working_directory / Path(output).expanduser()).resolve()
        if str(original_folder) != run.path:
            return None

    parent_path, _step = parse_run_and_step(start_from)
    if not stored_settings(parent_path):  # There is no run in that folder.
        return None
    parent = SavedRun(parent_path).stored_command()
    if parent.config_yaml == run.config_yaml:  # A folder cannot vouch for itself, or for a copy of itself.
        return None
    return parent
