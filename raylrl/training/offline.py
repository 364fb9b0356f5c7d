"""The SFT and DPO stages, which learn from the rows' own answers. They take RL's place in a run, and need no engines.

Under DPO, each row gives two examples, one after the other: its chosen answer, and then its rejected one.

A *job* is a task with its settings, and an `Item` is a data row with its id. A *policy* is a model that is trained.
`run.state` says how far training has come, and is what a checkpoint stores beside the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import stdev

import numpy as np
import torch

from raylrl.algos.losses import dpo_loss
from raylrl.algos.schedules import learning_rate
from raylrl.config.data import name_of_source
from raylrl.data.items import Item
from raylrl.data.order import shuffled_batches
from raylrl.records import Batch, Example, ForwardOutput, Metrics
from raylrl.report.report import Report
from raylrl.rows.dataset import Dataset
from raylrl.rows.examples import offline_examples
from raylrl.store.run import Run
from raylrl.tasks.job import Job
from raylrl.tasks.stages import Stage
from raylrl.training.evaluation import checkpoint_ranking_value
from raylrl.training.policies import Policies
from raylrl.training.policy import Policy
from raylrl.training.supervised import run_supervised_steps


async def train_sft_or_dpo(run: Run, data: Dataset, policies: Policies, report: Report) -> None:
    """Makes the SFT or DPO steps that the run has left, and measures the loss on the held-out rows when that is due."""
    settings = run.settings
    rows_of_steps = shuffled_batches(
        data.train,
        settings.batch.prompts,
        data.rows_to_train,
        settings.seed,
        skip=run.state.rows_trained,
        earlier_seeds=run.state.earlier_seeds,  # If this run continues one with another seed, no row is repeated.
    )

    async def take_step(step: int) -> dict[str, float]:
        items = next(rows_of_steps)
        batches = {}
        for policy in policies:
            batch = await _batch_of(run.job, policy, items, step, data.steps)
            if batch.examples:
                batches[policy.name] = batch
        metrics = await policies.train(batches)
        run.state = run.state.replace(rows_trained=run.state.rows_trained + len(items))
        return metrics

    async def evaluate_if_due(step: int) -> None:
        if not data.is_eval_due(step) or run.state.is_evaluated:  # A resumed run may have evaluated this step already.
            return
        async with policies.checkpointer.lock:  # Whoever sends commands to the learners must hold this lock.
            metrics = await _held_out_metrics(run.job, policies, data.eval)
        report.log_eval(step, metrics, episodes=[])
        await policies.checkpointer.save_if_best(step, checkpoint_ranking_value(settings, metrics, episodes=[]))

    await evaluate_if_due(run.state.step)
    report.start_step_clock()
    await run_supervised_steps(data.steps, take_step, run, policies.checkpointer, report, after_step=evaluate_if_due)


async def _batch_of(job: Job, policy: Policy, items: Sequence[Item], step: int, steps: int) -> Batch:
    """Returns what `policy` trains on in `step`, which is one of `steps` in all."""
    examples = []
    for item in items:
        examples.extend(_examples_of(job, policy, item))
    model = job.settings.models[policy.name]
    lr = learning_rate(model.lr, step, steps, schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
    if not examples or job.roles.main_stage is Stage.SFT:
        return Batch("sft", examples, lr, step=step, metrics={"lr": lr})
    # DPO's beta is the setting `kl.coef`.
    outputs = await policy.learner.compute_logprobs(examples, minibatches=1, with_reference=True)
    weighted_examples, metrics = weighted_for_dpo(examples, outputs, beta=job.settings.kl.coef)
    return Batch("weighted_sft", weighted_examples, lr, step=step, metrics=metrics | {"lr": lr})


def weighted_for_dpo(
    examples: list[Example], outputs: list[ForwardOutput], beta: float
) -> tuple[list[Example], dict[str, float]]:
    """Returns the examples with weights under which SFT's gradient equals DPO's, and DPO's metrics.

    In a "weighted_sft" batch, the learner multiplies each example's SFT loss by its weight.

    A pair's two sequences may land on different learner workers, so the loss is taken here, from the `outputs` of an
    extra forward pass. Each example's weight, kept as its `advantage`, is the loss's slope in that example's log-prob.
    """
    log_ratios = _log_ratios(outputs).requires_grad_()
    chosen = log_ratios[::2]
    rejected = log_ratios[1::2]
    loss = dpo_loss(chosen, rejected, beta).mean()
    loss.backward()
    assert log_ratios.grad is not None

    # SFT's loss is the negative log-prob, divided by the number of tokens. The weights undo the sign and the division.
    trained_tokens = sum(example.trained_tokens for example in examples)
    weights = (-log_ratios.grad * trained_tokens).tolist()
    weighted_examples = []
    for example, weight in zip(examples, weights, strict=True):
        weighted_examples.append(replace(example, advantage=weight))

    margins = beta * (chosen - rejected).detach()
    metrics = {"loss": loss.item(), "margin": margins.mean().item(), "accuracy": (margins > 0).double().mean().item()}
    return weighted_examples, metrics


def _log_ratios(outputs: list[ForwardOutput]) -> torch.Tensor:
    """Returns each sequence's log-prob under the policy, less its log-prob under the reference. Shape: [sequences]."""
    log_ratios = []
    for output in outputs:
        per_token = output.logprobs - output.reference_logprobs
        log_ratios.append(per_token.sum(dtype=np.float64))
    return torch.tensor(log_ratios)


def _examples_of(job: Job, policy: Policy, item: Item) -> list[Example]:
    """Returns one row's examples for `policy`. There are none if the row has answers only for other policies."""
    source_job = job.for_source(item.source)  # Each data set may have a task and columns of its own.
    examples_by_policy = offline_examples(source_job, item.row)
    return examples_by_policy.get(policy.name, [])


@dataclass(frozen=True)
class _RowLoss:
    """One policy's loss on one held-out row."""

    set_name: str
    """The name of the row's evaluation set. It is empty if the sets have no names."""
    total: float
    terms: int
    """How many losses `total` adds up: one for each token under SFT, and one for each pair under DPO."""
    pairs_right: int = 0
    """Under DPO, in how many pairs the policy prefers the chosen answer."""


async def _held_out_metrics(job: Job, policies: Policies, items: Sequence[Item]) -> Metrics:
    """Returns the loss on all of `items`, as "eval/loss", and on each named set of them, as "eval/NAME/loss"."""
    is_dpo = job.roles.main_stage is Stage.DPO
    row_losses = []
    for policy in policies:
        row_losses.extend(await _row_losses(job, policy, items, is_dpo=is_dpo))

    losses_by_prefix = {"eval": row_losses}
    for row_loss in row_losses:
        if row_loss.set_name:
            losses_by_prefix.setdefault(f"eval/{row_loss.set_name}", []).append(row_loss)
    metrics: Metrics = {}
    for prefix, losses_of_set in losses_by_prefix.items():
        for name, value in _summary(losses_of_set, is_dpo=is_dpo).items():
            metrics[f"{prefix}/{name}"] = value
    return metrics


async def _row_losses(job: Job, policy: Policy, items: Sequence[Item], *, is_dpo: bool) -> list[_RowLoss]:
    """Returns the loss of `policy` on each row that has an answer for it, from one forward pass over all of them."""
    example_counts = []
    all_examples = []
    for item in items:
        examples = _examples_of(job, policy, item)
        example_counts.append(len(examples))
        all_examples.extend(examples)
    if not all_examples:
        return []
    all_outputs = await policy.learner.compute_logprobs(all_examples, minibatches=1, with_reference=is_dpo)

    row_losses = []
    first_output = 0
    for item, example_count in zip(items, example_counts, strict=True):
        if not example_count:
            continue
        outputs = all_outputs[first_output : first_output + example_count]
        first_output += example_count
        pairs_right = 0
        if is_dpo:
            log_ratios = _log_ratios(outputs)
            chosen = log_ratios[::2]
            rejected = log_ratios[1::2]
            losses = dpo_loss(chosen, rejected, job.settings.kl.coef).numpy()
            pairs_right = int((chosen > rejected).sum())
        else:
            losses = -np.concatenate([output.logprobs for output in outputs])
        row_losses.append(_RowLoss(name_of_source(item.source), float(losses.sum()), len(losses), pairs_right))
    return row_losses


def _summary(row_losses: Sequence[_RowLoss], *, is_dpo: bool) -> Metrics:
    """Returns the mean loss of some rows, its standard error, and under DPO the share of pairs that are right."""
    terms = sum(row.terms for row in row_losses)
    mean_loss = sum(row.total for row in row_losses) / terms
    standard_error = None
    if len(row_losses) > 1:
        # The tokens of one row are not independent, so the rows are the samples. The mean loss is then a ratio of two
        # sums over rows, and this is the usual standard error of such a ratio.
        residuals = [row.total - mean_loss * row.terms for row in row_losses]
        standard_error = stdev(residuals) * math.sqrt(len(row_losses)) / terms
    metrics: Metrics = {"loss": mean_loss, "loss_stderr": standard_error, "rows": len(row_losses)}
    if is_dpo:
        metrics["accuracy"] = sum(row.pairs_right for row in row_losses) / terms
    return metrics
