"""The `raylrl` command. Results go to standard output; progress and errors to standard error."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from raylrl.errors import RunError, UsageError, did_you_mean
from raylrl.imports import quick_imports

COMMANDS = {
    "run": ("raylrl.run", "task=NAME", "train"),
    "check": ("raylrl.commands.check", "task=NAME [--smoke]", "find what would fail, and size the roles"),
    "rows": ("raylrl.commands.rows", "task=NAME data.train=FILE", "print the validated rows"),
    "prepare": ("raylrl.commands.prepare", "task=NAME data.train=RAW output=FILE", "turn raw logs into rows"),
    "score": ("raylrl.commands.score", "task=NAME replies=FILE", "reward given replies"),
    "eval": ("raylrl.commands.evaluate", "task=NAME", "evaluate a model without training"),
    "export": ("raylrl.commands.export", "RUN_DIR step=N", "write a standard model from a checkpoint"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 bad settings or data, 1 anything else."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or {"-h", "--help"} & set(words):
        print(_usage(), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if not sys.stderr.isatty():  # A job's log is plain lines.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    try:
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
        return 0 if words[0] == "rows" else 1
    return 0


def _dispatch(command: str, words: list[str]) -> None:
    from raylrl.cluster.connection import cluster_gpus, local_gpus
    from raylrl.commands.check_options import CheckOptions, take_options
    from raylrl.console import say
    from raylrl.job import load_job

    if command not in COMMANDS:
        raise UsageError(f'Unknown command "{command}". {did_you_mean(command, COMMANDS)}')
    if command == "export":  # It needs no task.
        import_module(COMMANDS[command][0]).main(words)
        return
    options, words = take_options(words) if command == "check" else (CheckOptions(), words)
    job = load_job(words, lambda: options.gpus or (local_gpus if command == "rows" else cluster_gpus)(), command)
    say(f"Task {job.spec.code.name}, profile {job.settings.profile}.")
    for note in job.task.notes() if command != "rows" else []:
        say(note)
    with quick_imports():
        module = import_module(COMMANDS[command][0])
    module.main(job, *[options] * (command == "check"))


def _usage() -> str:
    from raylrl.tasks.loading import task_names

    lines = [f"  raylrl {f'{name} {words}':<48}{purpose}" for name, (_, words, purpose) in COMMANDS.items()]
    settings = "A command with a task takes key=value settings and config=FILE.yaml."
    tasks = f"A task is one of {', '.join(task_names())}, or ./your_file.py."
    return "\n".join(["Usage:", *lines, "", settings, tasks])
