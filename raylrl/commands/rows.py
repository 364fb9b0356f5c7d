"""`raylrl rows`: the validated rows, as JSON lines. It starts no Ray and loads no weights."""

from raylrl.config.data import TRAIN
from raylrl.console import print_results, say
from raylrl.errors import PromptTooLong, UsageError
from raylrl.records import Row
from raylrl.rows.sources import check_length, read_source, source_keys
from raylrl.rows.validation import Prompts
from raylrl.store.json_lines import json_line
from raylrl.tasks.job import Job

TEMPLATE_TOKENS = 200  # More than a chat template adds, in all and for each message.
TEMPLATE_TOKENS_PER_MESSAGE = 16


class LengthCheck:
    """Loads a tokenizer, which takes seconds, only for a row that could be too long."""

    def __init__(self) -> None:
        self._has_tokenizer = True

    def __call__(self, job: Job, row: Row, prompts: Prompts) -> None:
        if not self._has_tokenizer or _surely_fits(job, prompts or job.task.first_prompts(row)):
            return
        try:
            check_length(job, row, prompts)
        except PromptTooLong:
            raise
        except UsageError as error:
            self._has_tokenizer = False
            say(f"Prompt lengths are not checked: {error}")


def main(job: Job) -> None:
    for key in source_keys(job, TRAIN):
        source = read_source(job, key, measure=LengthCheck())
        if raw := source.raw_rows:
            say(f"{raw} of these are raw. `raylrl prepare` turns them into training rows or drops them, as does a run.")
        print_results(json_line(item.row) for item in source.items)


def _surely_fits(job: Job, prompts: Prompts) -> bool:
    settings = job.settings
    for name, messages in prompts.items():
        model, most = settings.models[name], TEMPLATE_TOKENS
        for message in job.prompt(messages):
            most += len(message["content"].encode()) + TEMPLATE_TOKENS_PER_MESSAGE
        room = (model.max_model_len or 0) - model.sampling.max_tokens
        if most > room or most > (settings.data.max_prompt_tokens or room):
            return False
    return True
