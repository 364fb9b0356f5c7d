"""Settings that name something which none of the rows has. The rows are read only as far as the first that has it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from raylrl.commands.effects.usage import Usage
from raylrl.config.data import EVAL, TRAIN
from raylrl.data.checks import checked, well_formed
from raylrl.data.readers import read_records
from raylrl.data.turns import joined_turns, with_roles
from raylrl.errors import UsageError
from raylrl.records import Row
from raylrl.rows.sources import read_options
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread


def row_rules(usage: Usage) -> Iterator[Unread]:
    job = usage.job
    if usage.command == "score":  # Its rows come with its replies.
        return
    speakers = list(job.settings.data.roles)
    if speakers and usage.gave("data.roles") and _no_row(job, lambda row: _has_a_speaker(row, speakers)):
        refusal = "no row has a turn by such a speaker. The file's name for the speaker goes on the left."
        yield Unread(["data.roles"], refusal, [TRAIN, EVAL])


def holds_for_the_rows(rule: Unread, usage: Usage) -> bool:
    """Whether no row has the column that would give a task's setting its effect."""
    column = rule.unless_column
    if column is None:
        return True
    if usage.command == "score" or not usage.gave(*rule.keys):
        return False
    return _no_row(usage.job, lambda row: bool(row.get(column)))


def _has_a_speaker(row: Row, speakers: list[str]) -> bool:
    """A row has one of the speakers if it matters which role they get."""
    as_users = with_roles(row, dict.fromkeys(speakers, "user"))
    as_assistants = with_roles(row, dict.fromkeys(speakers, "assistant"))
    return as_users != as_assistants


def _no_row(job: Job, has_it: Callable[[Row], bool]) -> bool:
    """False where that cannot be told here. The command's own reading then reports any fault in the rows."""
    sources = job.settings.data.sources(TRAIN, EVAL)
    for key, source in sources.items():
        if Path(source.path).is_fifo() or Path(source.path).is_char_device():  # It can be read only once.
            return False
        own = job.of(key)
        options = read_options(own)
        try:
            records = read_records(source.path, options)
            named = (checked(well_formed(record), options.columns.applied) for record in records)
            for record in joined_turns(named, own.settings.data.turn_rows):
                if not record.fault and has_it(record.value):
                    return False
        except UsageError:
            return False
    return bool(sources)
