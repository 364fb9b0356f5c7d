"""The `raylrl` command. Results go to standard output; progress and errors to standard error."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from raylrl.console import only_results, say
from raylrl.errors import RunError, UsageError, did_you_mean
from raylrl.imports import quick_imports

COMMANDS = {
    "run": ("raylrl.run", "task=NAME", "train"),
    "try": ("raylrl.commands.try_out", "task=NAME [watch=true]", "see the reward on a few sampled replies"),
    "check": ("raylrl.commands.check", "task=NAME [--smoke]", "find what would fail, and size the roles"),
    "rows": ("raylrl.commands.rows", "task=NAME data.train=FILE", "print the validated rows"),
    "prepare": ("raylrl.commands.prepare", "task=NAME data.train=RAW output=FILE", "turn raw logs into rows"),
    "score": (
        "raylrl.commands.score",
        "task=NAME replies=FILE, or replies=RUN",
        "reward given replies, or a run's again",
    ),
    "eval": ("raylrl.commands.evaluate", "task=NAME", "evaluate a model without training"),
    "export": ("raylrl.commands.export", "RUN_DIR step=N", "write a standard model from a checkpoint"),
    "status": ("raylrl.commands.status", "RUN_DIR", "say how a run is doing"),
    "compare": ("raylrl.commands.compare", "A B", "compare two runs or evaluations, row by row"),
    "chat": ("raylrl.commands.chat", "RUN_DIR", "talk to a run's result"),
    "view": ("raylrl.commands.view", "RUN_DIR [RUN_DIR ...]", "open a run's page, or compare runs"),
    "trust": ("raylrl.commands.trust", "RUN_DIR [RUN_DIR ...]", "let commands run the code that a run names"),
    "selftest": ("raylrl.commands.selftest.command", "[models.policy.path=M]", "prove this hardware, or a model"),
}
WITHOUT_A_TASK = ("export", "status", "compare", "chat", "view", "trust", "selftest")
HELP = {"-h", "--help"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 bad settings or data, 1 anything else."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words:
        print(_usage(), file=sys.stderr)
        return 2
    if not sys.stderr.isatty():  # A job's log is plain lines.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    try:
        if "--version" in words:
            print(f"raylrl {version('raylrl')}")
        elif HELP & set(words) or words[0] == "help":
            print(_help([it for it in words if "=" in it]))
        else:
            with only_results():
                _dispatch(words[0], words[1:])
    except RunError as error:
        from raylrl.cluster.jobs import missing_upload_hint

        print(f"raylrl: {error}{missing_upload_hint(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("raylrl: interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if words[0] == "rows" or HELP & set(words) else 1
    return 0


def _dispatch(command: str, words: list[str]) -> None:
    from raylrl.cluster.connection import cluster_gpus, local_gpus
    from raylrl.commands.arguments import CheckOptions, TryOptions, load_job, take_options

    if command not in COMMANDS:
        raise UsageError(f'Unknown command "{command}". {did_you_mean(command, COMMANDS)}')
    if command in WITHOUT_A_TASK:
        import_module(COMMANDS[command][0]).main(words)
        return
    kind: Any = {"check": CheckOptions, "try": TryOptions}.get(command)
    options, words = take_options(words, kind) if kind else (None, words)
    job = load_job(words, local_gpus if command == "rows" else cluster_gpus, command)
    say(f"Task {job.spec.code.name}, profile {job.settings.profile}.")
    from raylrl.commands.effects.check import in_effect  # Only now, so that a mistyped setting is refused at once.

    job = in_effect(job, command)
    if command != "rows":
        for own in job.of_sources:
            own.spec.code.check_installed()
        for note in dict.fromkeys(note for it in job.of_sources for note in it.task.notes()):
            say(note)
    with quick_imports():
        module = import_module(COMMANDS[command][0])
    module.main(*filter(None, [job, options]))


def _help(words: list[str]) -> str:
    if not any(it.removeprefix("--").startswith(("task=", "config=")) for it in words):
        return _usage()
    from raylrl.commands.arguments import CheckOptions, take_options
    from raylrl.commands.help import task_help

    return task_help(take_options(words, CheckOptions)[1])


def _usage() -> str:
    from raylrl.tasks.loading import BUILT_IN, task_names

    commands = [f"  raylrl {f'{name} {words}':<48}{purpose}" for name, (_, words, purpose) in COMMANDS.items()]
    tasks = {name: BUILT_IN[name].purpose if name in BUILT_IN else "from another package" for name in task_names()}
    listed = [f"  {name:<14}{purpose}" for name, purpose in (tasks | {"./file.py": "your own"}).items()]
    settings = "A command with a task takes key=value settings and config=FILE.yaml."
    more = "`raylrl run task=NAME --help` lists that task's settings, and `raylrl --version` gives the version."
    return "\n".join(["Usage:", *commands, "", "Tasks:", *listed, "", settings, more])
