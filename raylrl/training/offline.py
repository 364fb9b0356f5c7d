"""SFT and DPO, which learn from the rows' own answers. They take RL's place in a run, and need no engines."""

import math
from collections.abc import Sequence
from dataclasses import replace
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
from raylrl.training.evaluation import value_to_rank_by
from raylrl.training.policies import Policies
from raylrl.training.policy import Policy
from raylrl.training.supervised import train_supervised


async def train_offline(run: Run, data: Dataset, policies: Policies, report: Report) -> None:
    settings, size = run.settings, run.settings.batch.prompts
    taken, earlier_seeds = run.state.rows_trained, run.state.earlier_seeds
    batches = shuffled_batches(
        data.train, size, data.rows_to_train, settings.seed, skip=taken, earlier_seeds=earlier_seeds
    )

    async def take_step(step: int) -> dict[str, float]:
        items = next(batches)
        made = {it.name: await _batch(run.job, it, items, step, data.steps) for it in policies}
        metrics = await policies.train({name: it for name, it in made.items() if it.examples})
        run.state = run.state.replace(rows_trained=run.state.rows_trained + len(items))
        return metrics

    async def evaluate_if_due(step: int) -> None:
        if data.eval_due(step) and not run.state.is_evaluated:
            async with policies.checkpointer.lock:
                metrics = await _held_out_metrics(run.job, policies, data.eval)
            report.log_eval(step, metrics, [])
            await policies.checkpointer.save_if_best(step, value_to_rank_by(settings, metrics, []))

    await evaluate_if_due(run.state.step)
    report.start_clock()
    await train_supervised(
        settings.algo.upper(), data.steps, take_step, run, policies.checkpointer, report, after_step=evaluate_if_due
    )


async def _batch(job: Job, policy: Policy, items: Sequence[Item], step: int, steps: int) -> Batch:
    model, examples = job.settings.models[policy.name], [it for item in items for it in _examples(job, policy, item)]
    lr = learning_rate(model.lr, step, steps, schedule=model.lr_schedule, ramp_steps=model.lr_ramp_steps)
    if not examples or job.settings.algo == "sft":
        return Batch("sft", examples, lr, step=step, metrics={"lr": lr})
    outputs = await policy.learner.compute_logprobs(examples, minibatches=1, with_reference=True)
    examples, metrics = weighted_for_dpo(examples, outputs, job.settings.kl.coef)
    return Batch("weighted_sft", examples, lr, step=step, metrics=metrics | {"lr": lr})


def weighted_for_dpo(
    examples: list[Example], outputs: list[ForwardOutput], beta: float
) -> tuple[list[Example], dict[str, float]]:
    """Weights under which SFT's gradient is DPO's, and DPO's metrics.

    A pair's two sequences may land on different ranks, so the loss is taken here, from a forward pass of its own.
    """
    log_ratios = _log_ratios(outputs).requires_grad_()
    (loss := dpo_loss(log_ratios[::2], log_ratios[1::2], beta).mean()).backward()
    assert log_ratios.grad is not None
    weights = (-log_ratios.grad * sum(it.trained_tokens for it in examples)).tolist()  # SFT divides by the tokens.
    margins = beta * (log_ratios[::2] - log_ratios[1::2]).detach()
    metrics = {"loss": loss.item(), "margin": margins.mean().item(), "accuracy": (margins > 0).double().mean().item()}
    return [replace(it, advantage=weight) for it, weight in zip(examples, weights, strict=True)], metrics


def _log_ratios(outputs: list[ForwardOutput]) -> torch.Tensor:
    """[sequences]: each one's summed log-prob, less the reference's."""
    return torch.tensor([(it.logprobs - it.reference_logprobs).sum(dtype=np.float64) for it in outputs])


def _examples(job: Job, policy: Policy, item: Item) -> list[Example]:
    return offline_examples(job.of(item.source), item.row).get(policy.name, [])


async def _held_out_metrics(job: Job, policies: Policies, items: Sequence[Item]) -> Metrics:
    is_dpo, rows = job.settings.algo == "dpo", list[tuple[str, float, int, float]]()
    for policy in policies:
        shown = [(it, examples) for it in items if (examples := _examples(job, policy, it))]
        flat = [example for _, examples in shown for example in examples]
        outputs = iter(
            await policy.learner.compute_logprobs(flat, minibatches=1, with_reference=is_dpo) if flat else []
        )
        for item, examples in shown:
            own = [next(outputs) for _ in examples]
            if is_dpo:
                chosen, rejected = _log_ratios(own).view(-1, 2).T
                losses, right = dpo_loss(chosen, rejected, job.settings.kl.coef).numpy(), int((chosen > rejected).sum())
            else:
                losses, right = -np.concatenate([it.logprobs for it in own]), 0
            rows.append((name_of_source(item.source), float(losses.sum()), len(losses), right))
    metrics: Metrics = {}
    for name in dict.fromkeys(["", *(it[0] for it in rows)]):
        _, losses_, counts, rights = zip(*(it for it in rows if name in ("", it[0])), strict=True)
        loss = sum(losses_) / sum(counts)
        residuals = [it - loss * count for it, count in zip(losses_, counts, strict=True)]
        error = stdev(residuals) * math.sqrt(len(counts)) / sum(counts) if len(counts) > 1 else None
        own_metrics = {"loss": loss, "loss_stderr": error, "rows": len(counts)}
        own_metrics |= {"accuracy": sum(rights) / sum(counts)} if is_dpo else {}
        metrics |= {"/".join(filter(None, ("eval", name, key))): it for key, it in own_metrics.items()}
    return metrics
