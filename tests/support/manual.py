"""Reads the examples out of the manual, so that tests run what its pages show."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ROOT / "examples"
SAVED_FILE = re.compile(r"Save\s+this\s+as\s+`(?P<name>[\w.]+)`:\s+```\w+\n(?P<content>.*?)```", re.DOTALL)
# The start of a raylrl command, after any `echo ... |`, environment variable or `ray job submit --`.
PROGRAM = re.compile(r"(?:^|\s)raylrl(?P<runs_as_module>\.run)? ")


@dataclass(frozen=True)
class Command:
    """One raylrl command that the manual shows."""

    line: str
    name: str
    """The subcommand, such as "run"."""
    arguments: tuple[str, ...]

    def value_of(self, key):
        """Returns the value of the argument `key=VALUE`, or None if there is no such argument."""
        for argument in self.arguments:
            if argument.startswith(f"{key}="):
                return argument.removeprefix(f"{key}=")
        return None

    @property
    def names_its_task(self):
        """Whether it has its own task or config, and does not take them from an earlier run."""
        return bool(self.value_of("task") or self.value_of("config"))


def blocks_in(page, language="python"):
    """Returns the text of the page's fenced blocks in that language. `page` is relative to the repository."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(page):
    """Returns the raylrl commands in the page's shell blocks, in order."""
    return _commands("".join(blocks_in(page, "sh")))


def commands_of_examples():
    """Returns the command that each file in examples/ gives in its docstring or comment."""
    commands = []
    for file in sorted([*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.yaml")]):
        lines = file.read_text().replace("\\\n", " ").splitlines()
        for line in lines:
            uncommented = line.lstrip("# ")
            if uncommented.startswith("raylrl run "):
                commands += _commands(uncommented)
    return commands


def save_files_of(page, folder):
    """Writes each block that the page introduces with "Save this as `NAME`:" into the folder."""
    for match in SAVED_FILE.finditer((ROOT / page).read_text()):
        (folder / match["name"]).write_text(match["content"])


def _commands(script):
    commands = []
    for line in script.replace("\\\n", " ").splitlines():
        program = PROGRAM.search(line)
        if program is None:
            continue
        words = shlex.split(line[program.end() :], comments=True)
        if program["runs_as_module"]:
            words.insert(0, "run")
        commands.append(Command(line.strip(), words[0], tuple(words[1:])))
    return commands
