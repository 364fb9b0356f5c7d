"""The warm-up stage: SFT on the task's demonstrations, before RL.

A demonstration is a conversation that shows a policy what to write. This stage has nothing to do with the learning
rate's own warm-up, which is the setting `lr_ramp_steps`.

A *job* is a task with its settings, and an `Item` is a data row with its id. `job.for_source(item.source)` is the job
with the task that the row's data set uses. A *policy* is a trained model. Its weights' *version* counts RL steps, and
is 0 here.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from raylrl.algos.schedules import learning_rate
from raylrl.cluster.waiting import gather_or_cancel
from raylrl.console import say
from raylrl.conversation.types import Conversation, Message
from raylrl.data.items import Item
from raylrl.data.order import EarlierSeeds, shuffled_batches
from raylrl.data.sequences import MappedList
from raylrl.errors import PromptTooLong, UsageError
from raylrl.models.files import is_fine_tuned
from raylrl.records import Batch, Example, derive_seed
from raylrl.report.report import Report
from raylrl.rollout.rollouts import Rollouts
from raylrl.rows.examples import demonstrations_to_train_on, tokenize_demonstration
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.tasks.stages import Stage
from raylrl.training.evaluation import evaluate
from raylrl.training.policies import Policies
from raylrl.training.policy import Policy
from raylrl.training.supervised import run_supervised_steps

WarmupBatch = dict[str, list[Example]]  # One step's examples, by the policy's name.
Demonstrations = dict[str, list[list[Message]]]  # One row's conversations, by the policy's name.


async def warm_up(
    run: Run,
    batches: list[WarmupBatch],
    held_out: Sequence[Item],
    rollouts: Rollouts,
    policies: Policies,
    report: Report,
) -> None:
    """Trains on `batches`, one for each step, and leaves the policies ready for the next stage.

    It must be called even if there are no batches, as it also sets the KL reference and gives the engines weights.
    """
    settings = run.settings
    is_before_first_step = bool(batches) and run.state.step == 0
    if settings.eval.before_warmup and held_out and is_before_first_step and Stage.RL in run.job.roles.stages:
        async with policies.checkpointer.lock:
            await policies.sync_weights(version=0)
        metrics, episodes = await evaluate(run.job, rollouts, held_out, report.progress)
        report.log_base_eval(metrics, episodes)  # These metrics go under base/, and not under eval/.

    async def take_step(step: int) -> dict[str, float]:
        lr = learning_rate(settings.warmup.lr, step, len(batches), schedule=settings.warmup.lr_schedule, ramp_steps=0)
        batch_by_policy = {}
        for name, examples in batches[step - 1].items():
            if examples:
                batch_by_policy[name] = Batch("sft", examples, lr, step=step)
        return await policies.train(batch_by_policy)

    await run_supervised_steps(len(batches), take_step, run, policies.checkpointer, report)
    await _end_warmup(run, batches, policies, report)


async def _end_warmup(run: Run, batches: list[WarmupBatch], policies: Policies, report: Report) -> None:
    """Exports the warmed-up policies that a later stage loads from files, and moves the run on to its next stage."""
    policies_to_export = []
    for policy in policies:
        was_trained = any(batch.get(policy.name) for batch in batches)
        # `warmup.separate` asks for an export. So does a task that uses the *start model*, a frozen copy of the policy
        # as it is when RL begins.
        is_loaded_later = run.settings.warmup.separate or run.settings.uses_start_model(policy.name)
        if was_trained and is_loaded_later:
            policies_to_export.append(policy)

    checkpointer = policies.checkpointer
    async with checkpointer.blocking_checkpoints():  # No checkpoint is taken within this block.
        if policies_to_export:
            report.progress.show_phase("Saving the warm-up's result")
            await checkpointer.wait_for_write()  # A learner may be replaced, and must first have written its shards.
            await gather_or_cancel(_export_as_start(policy, run) for policy in policies_to_export)
            say(f"The weights after the warm-up are in {run.folder.warmup_export_folder}")
        await policies.reset_optimizer_and_reference()
        exported_names = [policy.name for policy in policies_to_export]
        # `staged` tells a resumed run which policies to load from the export, and `kl_coefs` has each policy's KL
        # coefficient. `earlier_seeds` was about this stage's order of rows, so it is cleared.
        run.end_stage(staged=exported_names, kl_coefs=policies.kl_coefs, earlier_seeds=[])
    await checkpointer.save_if_due()


async def _export_as_start(policy: Policy, run: Run) -> None:
    """Exports a warmed-up policy, and makes that export the model that RL starts from."""
    # The export records the run's split: which rows are trained on, and which are held out.
    await policy.export(run.folder.warmup_export_folder, split=run.state.split)
    # With LoRA and `warmup.separate`, the adapter is merged into the base model, and a new learner replaces the old.
    has_new_learner = await policy.adopt_warmup_export(run.folder.warmup_export_folder)
    if has_new_learner:
        await policy.start()


def build_warmup_batches(job: Job, items: Sequence[Item], earlier_seeds: EarlierSeeds = ()) -> list[WarmupBatch]:
    """Returns each warm-up step's examples. They are built before any weights load, so that a fault shows at once.

    `earlier_seeds` matters if this run started from a checkpoint of a run with another seed. It lists each such seed
    with the number of rows that had been taken by its end, so that the order goes on without repeating a row.
    """
    warmup = job.settings.warmup
    if not (warmup.steps or warmup.epochs):
        return []
    policy_names = [name for name in job.task.policies if _needs_warmup(job, name)]
    if not policy_names:
        return []
    demonstrated_rows = _demonstrated_rows(job, items)
    if not demonstrated_rows:
        raise UsageError("The warm-up needs demonstrations, and the task gives none. Set warmup.steps=0.")
    indices_of_steps = _row_indices_of_steps(job, len(demonstrated_rows), earlier_seeds)

    # Only the rows that some step takes are tokenised, and each of those only once.
    indices_taken = set()
    for indices in indices_of_steps:
        indices_taken.update(indices)
    examples_of_row: dict[tuple[int, str], list[Example]] = {}
    skipped_count = 0
    for index in sorted(indices_taken):
        item, demonstrations = demonstrated_rows[index]
        for name in policy_names:
            examples = _examples_of(job, name, item, demonstrations)
            examples_of_row[index, name] = [example for example in examples if example is not None]
            skipped_count += len(examples) - len(examples_of_row[index, name])
    if skipped_count:
        say(f"Skipped {skipped_count} demonstrations that are too long or not valid.")

    batches = []
    for indices in indices_of_steps:
        batch: WarmupBatch = {name: [] for name in policy_names}
        for name in policy_names:
            for index in indices:
                batch[name].extend(examples_of_row[index, name])
        batches.append(batch)
    return batches


def _demonstrated_rows(job: Job, items: Sequence[Item]) -> Sequence[tuple[Item, Demonstrations]]:
    """Returns a pair of the row and its demonstrations, for each row for which the task gives any."""

    def each_demonstrated_row() -> Iterator[tuple[Item, Demonstrations]]:
        for item in items:
            demonstrations = job.for_source(item.source).task.demonstrations(item.row)
            if demonstrations:
                yield item, demonstrations

    return MappedList(each_demonstrated_row())  # This list lies in a file, as the rows may not fit in memory.


def _row_indices_of_steps(job: Job, row_count: int, earlier_seeds: EarlierSeeds) -> list[list[int]]:
    """Returns, for each step, which of `row_count` rows it trains on."""
    warmup = job.settings.warmup
    rows_per_step = warmup.rows
    total_rows = rows_per_step * warmup.steps if warmup.steps else math.ceil(warmup.epochs * row_count)
    seed = derive_seed(job.settings.seed, "warm-up")
    earlier_warmup_seeds = [(derive_seed(run_seed, "warm-up"), rows_taken) for run_seed, rows_taken in earlier_seeds]
    return list(shuffled_batches(range(row_count), rows_per_step, total_rows, seed, earlier_seeds=earlier_warmup_seeds))


def _needs_warmup(job: Job, name: str) -> bool:
    """Returns whether the policy `name` takes part in the warm-up.

    If `models.NAME.warmup` is not set, this guesses from the model's files, and tells the user where it may be wrong.
    """
    model = job.settings.models[name]
    if model.warmup is not None:
        return model.warmup
    if is_fine_tuned(model):
        say(f"{name} is fine-tuned already, so it skips the warm-up. To warm it up, set models.{name}.warmup=true.")
        return False
    if Path(str(model.path)).is_dir():
        say(f"{name} is warmed up first. If {model.path} is fine-tuned already, set models.{name}.warmup=false.")
    return True


def _examples_of(job: Job, name: str, item: Item, demonstrations: Demonstrations) -> list[Example | None]:
    """Returns the examples that one row gives the policy `name`. None stands for a demonstration that is skipped."""
    source_job = job.for_source(item.source)
    try:
        # This drops any demonstration whose last turn has the weight 0, and raises ValueError for a malformed one.
        conversations = demonstrations_to_train_on(demonstrations.get(name, []))
        return [_example_of(source_job, name, conversation) for conversation in conversations]
    except PromptTooLong as error:
        raise PromptTooLong(f"Row {item.id}: {error}. Fix it, or set data.on_bad_row=skip.") from None
    except ValueError as error:
        if source_job.settings.data.on_bad_row == "skip":
            return [None]
        raise UsageError(f"Row {item.id}: {error}. Fix it, or set data.on_bad_row=skip.") from None


def _example_of(job: Job, name: str, conversation: Conversation) -> Example | None:
    """Returns a demonstration as tokens, or None if it is too long and the user has chosen to skip long rows."""
    max_tokens = job.settings.warmup.max_tokens or math.inf
    try:
        return tokenize_demonstration(job, name, conversation, max_tokens)
    except PromptTooLong:
        if job.settings.data.skips_long_rows:
            return None
        raise
