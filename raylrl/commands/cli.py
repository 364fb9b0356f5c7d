"""The `raylrl` command. Results go to standard output, and progress and errors to standard error.

Most imports here stand inside functions, so that `--help` and a mistyped setting never wait for torch or Ray to load.

*Words* are the command line's arguments. A *task* is the code that defines prompts and rewards, and a *job* is a task
with its checked settings. A *profile* (cpu, gpu or paper) is the set of defaults for one size of hardware.
"""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple

from raylrl.console import say, stdout_reserved_for_results
from raylrl.errors import RunError, UsageError, did_you_mean
from raylrl.imports import gc_paused_for_imports


class Command(NamedTuple):
    module: str
    """The module whose `main` carries the command out."""
    arguments: str
    """The typical arguments, as the usage text shows them."""
    purpose: str
    takes_a_task: bool = True
    """If true, `main` gets a job, which is a task with its checked settings. If false, it gets the words as typed."""


COMMANDS = {
    "run": Command("raylrl.run", "task=NAME", "Train a model, or resume a run."),
    "try": Command("raylrl.commands.try_out", "task=NAME [watch=true]", "Sample a few replies and show their rewards."),
    "check": Command(
        "raylrl.commands.check", "task=NAME [--smoke]", "Find what would fail in a run, and plan its use of memory."
    ),
    "rows": Command("raylrl.commands.rows", "task=NAME data.train=FILE", "Check your rows, and print them as read."),
    "prepare": Command(
        "raylrl.commands.prepare", "task=NAME data.train=RAW output=FILE", "Turn raw data into training rows."
    ),
    "score": Command(
        "raylrl.commands.score",
        "task=NAME replies=FILE, or replies=RUN",
        "Score the replies in a file, or a run's replies again.",
    ),
    "eval": Command("raylrl.commands.evaluate", "task=NAME", "Evaluate a model without training it."),
    "export": Command(
        "raylrl.commands.export", "RUN_DIR step=N", "Save a checkpoint as a Hugging Face model.", takes_a_task=False
    ),
    "status": Command("raylrl.commands.status", "RUN_DIR", "Show how a run is doing.", takes_a_task=False),
    "compare": Command(
        "raylrl.commands.compare", "A B", "Compare two runs or evaluations, row by row.", takes_a_task=False
    ),
    "chat": Command("raylrl.commands.chat", "RUN_DIR", "Chat with the model that a run trained.", takes_a_task=False),
    "view": Command(
        "raylrl.commands.view",
        "RUN_DIR [RUN_DIR ...]",
        "Open a page of curves and samples for one run or several.",
        takes_a_task=False,
    ),
    "trust": Command(
        "raylrl.commands.trust",
        "RUN_DIR [RUN_DIR ...]",
        "Allow commands to run the code that someone else's run names.",
        takes_a_task=False,
    ),
    "selftest": Command(
        "raylrl.commands.selftest.command",
        "[models.policy.path=M]",
        "Test that raylrl works on this hardware, or with a given model.",
        takes_a_task=False,
    ),
}
HELP_FLAGS = {"-h", "--help"}
EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2  # The settings or the rows are at fault.
COMMAND_COLUMN_WIDTH = 48
TASK_COLUMN_WIDTH = 14


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` give, or else the command line, and returns the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words:
        print(_usage(), file=sys.stderr)
        return EXIT_BAD_INPUT
    if not sys.stderr.isatty():  # A log file should get plain lines, with no progress bars or colours.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with SIGINT ignored.

    command_name, *command_words = words
    has_help_flag = not HELP_FLAGS.isdisjoint(words)
    try:
        if "--version" in words:
            print(f"raylrl {version('raylrl')}")
        elif has_help_flag or command_name == "help":
            print(_help(words))
        else:
            with stdout_reserved_for_results():  # Whatever a library or the user's code prints goes to standard error.
                _dispatch(command_name, command_words)
    except RunError as error:
        from raylrl.cluster.jobs import missing_upload_hint

        hint = missing_upload_hint(str(error))  # This is empty unless a Ray job's upload may have left out a file.
        print(f"raylrl: {error}{hint}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, UsageError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("raylrl: interrupted.", file=sys.stderr)
        return EXIT_FAILED
    except BrokenPipeError:  # The reader of our output has gone, as with `| head`.
        # Python would complain again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # Printing is all that `rows` and `--help` do, so no work is lost if the reader stops early.
        only_prints = command_name == "rows" or has_help_flag
        return EXIT_DONE if only_prints else EXIT_FAILED
    return EXIT_DONE


def _dispatch(command_name: str, words: list[str]) -> None:
    if command_name not in COMMANDS:
        raise UsageError(f'Unknown command "{command_name}". {did_you_mean(command_name, COMMANDS)}')
    command = COMMANDS[command_name]
    if command.takes_a_task:
        _run_with_a_task(command_name, words)
    else:
        import_module(command.module).main(words)


def _run_with_a_task(command_name: str, words: list[str]) -> None:
    from raylrl.cluster.connection import count_cluster_gpus, count_local_gpus
    from raylrl.commands.arguments import CheckOptions, TryOptions, load_job, split_off_options

    options: Any = None
    if command_name == "check":
        options, words = split_off_options(words, CheckOptions)
    elif command_name == "try":
        options, words = split_off_options(words, TryOptions)
    only_reads_rows = command_name == "rows"  # It starts no cluster, and does no rollouts.
    count_gpus = count_local_gpus if only_reads_rows else count_cluster_gpus
    job = load_job(words, count_gpus, command_name)  # If no profile is named, the number of GPUs chooses one.
    say(f"Task {job.spec.code.name}, profile {job.settings.profile}.")

    # This import is slow. It comes after `load_job`, so that a mistyped setting is refused at once.
    from raylrl.commands.effects.check import check_settings_take_effect

    job = check_settings_take_effect(job, command_name)  # For `eval`, this may also change the sampling settings.
    if not only_reads_rows:
        source_jobs = job.source_jobs  # Each set of rows, such as data.train.math, may have a task of its own.
        for source_job in source_jobs:
            source_job.spec.code.check_installed()  # This raises if the task needs a package that is missing.
        notes = []  # These are what the tasks want to tell the user before the command starts.
        for source_job in source_jobs:
            for note in source_job.task.notes():
                if note not in notes:
                    notes.append(note)
        for note in notes:
            say(note)

    with gc_paused_for_imports():
        module = import_module(COMMANDS[command_name].module)
    if options is None:
        module.main(job)
    else:
        module.main(job, options)


def _help(words: list[str]) -> str:
    """Returns a task's settings if the words name a task or a config file, and otherwise the list of commands."""
    setting_words = [word for word in words if "=" in word]
    if not any(word.removeprefix("--").startswith(("task=", "config=")) for word in setting_words):
        return _usage()
    from raylrl.commands.arguments import CheckOptions, split_off_options
    from raylrl.commands.help import task_help

    # Options such as plan=FILE are dropped, as they would be refused as unknown settings.
    _, setting_words = split_off_options(setting_words, CheckOptions)
    return task_help(setting_words)


def _usage() -> str:
    from raylrl.tasks.loading import BUILT_IN_TASKS, task_names

    lines = ["Usage:"]
    for name, command in COMMANDS.items():
        example = f"{name} {command.arguments}"
        lines.append(f"  raylrl {example.ljust(COMMAND_COLUMN_WIDTH)}{command.purpose}")

    lines += ["", "Tasks:"]
    for name in task_names():
        purpose = BUILT_IN_TASKS[name].purpose if name in BUILT_IN_TASKS else "a task from another installed package"
        lines.append(f"  {name.ljust(TASK_COLUMN_WIDTH)}{purpose}")
    lines.append(f"  {'./file.py'.ljust(TASK_COLUMN_WIDTH)}a task of your own")

    lines += [
        "",
        "A command that takes a task also takes settings, as key=value words or in config=FILE.yaml.",
        "`raylrl run task=NAME --help` lists that task's settings, and `raylrl --version` prints the version.",
    ]
    return "\n".join(lines)
