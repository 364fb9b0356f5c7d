"""`raylrl rows`: checks the rows of `data.train`, and prints them as the task reads them, one JSON object to a line.

The command starts no Ray and loads no weights, so it is the quickest way to try out a file of rows. A *job* is a task
with its checked settings. A *source* is one file or data set of rows. A *raw* row is data that the task must first turn
into training rows.
"""

from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.console import print_results, say
from raylrl.errors import PromptTooLong, UsageError
from raylrl.records import Row
from raylrl.rows.sources import check_prompt_length, read_source, source_keys
from raylrl.rows.validation import PromptByPolicy
from raylrl.store.json_lines import json_line
from raylrl.tasks.job import Job

# These are upper bounds on the tokens that a chat template adds: once for the whole prompt, and for each message.
TEMPLATE_TOKENS = 200
TEMPLATE_TOKENS_PER_MESSAGE = 16


def main(job: Job) -> None:
    """Prints the valid rows of each source that `data.train` names."""
    for source_key in source_keys(job, DATA_TRAIN_KEY):
        source = read_source(job, source_key, length_check=LengthCheck())
        if source.raw_row_count:
            say(
                f"{source.raw_row_count} of these are raw. "
                "`raylrl prepare` turns them into training rows or drops them, as does a run."
            )
        print_results(json_line(item.row) for item in source.items)


class LengthCheck:
    """Checks that each row's prompts fit.

    A tokenizer takes seconds to load, so it is loaded only when a prompt's length in bytes leaves room for doubt.
    """

    def __init__(self) -> None:
        self._can_load_tokenizer = True

    def __call__(self, job: Job, row: Row, prompts: PromptByPolicy) -> None:
        """Raises PromptTooLong if a prompt of `row` is too long.

        `prompts` has each policy's first prompt, by the policy's name. It is empty if the caller has not built them.
        """
        if not self._can_load_tokenizer:
            return
        if _surely_fits(job, prompts or job.task.first_prompts(row)):
            return
        try:
            check_prompt_length(job, row, prompts)  # This counts with the tokenizer.
        except PromptTooLong:
            raise
        except UsageError as error:  # The tokenizer cannot be loaded. The rows' other checks are still useful.
            self._can_load_tokenizer = False
            say(f"Prompt lengths are not checked: {error}")


def _surely_fits(job: Job, prompts: PromptByPolicy) -> bool:
    """Returns whether each policy's prompt would be short enough even if each of its bytes were a token."""
    max_prompt_tokens = job.settings.data.max_prompt_tokens
    for policy_name, messages in prompts.items():
        most_tokens = TEMPLATE_TOKENS
        for message in job.with_system_prompt(messages):  # This adds the run's system prompt, if it has one.
            most_tokens += len(message["content"].encode()) + TEMPLATE_TOKENS_PER_MESSAGE

        model = job.settings.models[policy_name]
        context_length = model.max_model_len or 0  # If the settings do not give it, nothing is sure to fit.
        if most_tokens > context_length - model.sampling.max_tokens:
            return False
        if max_prompt_tokens and most_tokens > max_prompt_tokens:
            return False
    return True
