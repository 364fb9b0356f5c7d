import os
import subprocess
import sys

import pytest
import torch

from raylrl.records import Batch
from raylrl.rows.examples import offline_examples
from raylrl.training.offline import weighted_for_dpo
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.local import job_of, said
from tests.support.trl_offline_oracle import BETA, MOVED, ROWS, TEMPLATE_WITH_NO_BREAK


@pytest.fixture(scope="module")
def trls(llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("trl") / "found.pt"
    environment = os.environ.copy()
    environment.pop("LOCAL_RANK", None)
    subprocess.run([sys.executable, "-m", "tests.support.trl_offline_oracle", llama, file], check=True, env=environment)
    return torch.load(file)


def examples_of(llama, algo, rows):
    words = f"algo={algo}", f"models.policy.path={llama}", f"models.policy.chat_template={TEMPLATE_WITH_NO_BREAK}"
    job = job_of(*words, task="prompts")
    examples = []
    for row in rows:
        examples += offline_examples(job, job.task.validate(row))["policy"]
    return examples


@pytest.mark.slow
def test_sft_gives_trls_loss_and_gradient(llama, trls, process_group):
    examples = examples_of(llama, "sft", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS])
    trainer = trainer_of(llama, "algo=sft", *SHOW_GRADIENTS)
    assert trainer.step(Batch("sft", examples, lr=0))["loss"] == pytest.approx(trls["sft"]["loss"], rel=1e-5)
    assert relative_error(gradients_seen(trainer), trls["sft"]["gradients"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1000, 8])
def test_dpo_gives_trls_loss_and_gradient_also_when_a_pair_is_parted(llama, trls, process_group, budget):
    words = "algo=dpo", f"kl.coef={BETA}", f"models.policy.learner.micro_batch_tokens={budget}"
    examples = examples_of(llama, "dpo", ROWS)
    trainer = trainer_of(llama, *words, *SHOW_GRADIENTS)
    trainer.reset_optimizer_and_reference()
    for tensor in trainer.model.module.parameters():
        tensor.data.mul_(MOVED)
    weighted, metrics = weighted_for_dpo(examples, trainer.compute_logprobs(examples, 1, with_reference=True), BETA)
    computed = trainer.step(Batch("weighted_sft", weighted, lr=0))["tokens_computed"]
    assert metrics["loss"] == pytest.approx(trls["dpo"]["loss"], rel=1e-5)
    assert relative_error(gradients_seen(trainer), trls["dpo"]["gradients"]) < 1e-4
    repeated_prompt_tokens = sum(example.prompt_length for example in examples[::2])
    each_prompt_once = sum(len(example.ids) - 1 for example in examples) - repeated_prompt_tokens
    assert (computed <= each_prompt_once) == (budget == 1000)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": said("a cough"), "chosen": said("", "dry")[1:], "rejected": said("", "wet")[1:]},
        {"chosen": said("a cough", "dry"), "rejected": said("a cough", "wet")},
        {"prompt": "a cough", "chosen": said("a cough", "dry"), "rejected": said("a cough", "wet")},
        {"chosen": "\n\nHuman: a cough\n\nAssistant: dry", "rejected": "\n\nHuman: a cough\n\nAssistant: wet"},
    ],
)
def test_each_of_trls_layouts_of_a_pair_gives_the_same_tokens(llama, row):
    def tokens_of(pair):
        return [(example.ids.tolist(), example.prompt_length) for example in examples_of(llama, "dpo", [pair])]

    assert tokens_of(row) == tokens_of({"prompt": "a cough", "chosen": "dry", "rejected": "wet"})


def test_sft_teaches_every_answer_of_a_conversation(llama):
    first, second = examples_of(llama, "sft", [{"messages": said("a cough", "dry ?", "wet", "a fever ?")}])
    assert second.ids[: len(first.ids)].tolist() == first.ids.tolist()
    assert second.prompt_length > len(first.ids)


def test_an_answer_in_json_stays_text(llama):
    job = job_of("algo=sft", task="prompts")
    answer = '[{"from": "Paris", "to": "Rome"}]'
    assert job.task.demonstrations({"prompt": "a", "completion": answer})["policy"] == [said("a", answer)]
