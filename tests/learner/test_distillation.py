import pytest
import torch

from raylrl.commands.selftest.tiny import save, tiny_model
from raylrl.data.items import Item
from raylrl.errors import UsageError
from raylrl.models.logits import plain_logprobs
from raylrl.records import Batch, Reply
from raylrl.training.batches import examples_of, scored_groups, set_group_advantages
from raylrl.training.preflight import check_models_can_train
from tests.support.learner import SHOW_GRADIENTS, gradients_seen, relative_error, trainer_of
from tests.support.local import job_of, local_worker
from tests.support.runs import tiny


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save(tiny_model(num_hidden_layers=3), tmp_path_factory.mktemp("teacher"))


def reply_logprobs(model, reply):
    return plain_logprobs(model, torch.tensor(reply.prompt_ids + reply.token_ids))[len(reply.prompt_ids) - 1 :]


@pytest.mark.parametrize("reward", [[], ["reward=examples/rewards.py:brief"]])
async def test_the_gradient_is_that_of_each_tokens_reverse_kl_and_of_any_reward(llama, teacher, process_group, reward):
    words = "algo=distill", "distill.coef=0.5", "batch.group_size=3", *tiny(llama), *tiny(teacher, "teacher")
    job = job_of(*words, *reward, task="prompts")
    episode = await local_worker(job).rollout(Item("row", {"prompt": "a cough"}), "1-0")
    episode.replies[0].reward -= len(reward)  # Replies of one length would tie.
    groups = scored_groups("policy", [episode])
    set_group_advantages(groups, job.settings)
    trainer = trainer_of(llama, *SHOW_GRADIENTS)
    trainer.step(Batch("rl", list(examples_of(groups, job.settings).values()), lr=0))

    student = tiny_model()
    taught = tiny_model(num_hidden_layers=3)
    losses = []
    for reply in episode.replies:
        by_student = reply_logprobs(student, reply)
        by_teacher = reply_logprobs(taught, reply).detach()
        assert reply.metrics["teacher_kl"] == pytest.approx((by_student - by_teacher).mean().item(), abs=1e-4)
        assert bool(reply.advantage) == bool(reward)
        losses.append(-(reply.advantage + 0.5 * (by_teacher - by_student.detach())) * by_student)
    torch.cat(losses).mean().backward()
    expected = {name: tensor.grad for name, tensor in student.named_parameters()}
    assert relative_error(gradients_seen(trainer), expected) < 1e-4


async def test_logprobs_cover_every_turn_of_a_trajectory_in_one_pass(llama, teacher):
    worker = local_worker(job_of(*tiny(llama), *tiny(teacher, "teacher"), task="prompts"))
    ctx = worker._context(Item("row", {}), "1-0")
    reply = await ctx.model("policy").extend((await ctx.model("policy").sample("a cough"))[0], "is it dry ?")
    expected = torch.cat([reply_logprobs(tiny_model(num_hidden_layers=3), turn) for turn in reply.turns])
    assert await ctx.model("teacher").logprobs(reply) == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(worker.pools.sent) == 3


def test_a_teacher_with_another_tokenizer_or_behind_a_url_is_refused(llama, tmp_path):
    other = save(tiny_model(), tmp_path, corpus="quite other words give other merges")
    for word, cause in [(f"path={other}", "different tokenizers"), ("url=http://localhost:1/v1", "no url")]:
        with pytest.raises(UsageError, match=cause):
            check_models_can_train(job_of("algo=distill", *tiny(llama), f"models.teacher.{word}", task="prompts"))
    with pytest.raises(UsageError, match=r"models\.teacher\.path"):
        check_models_can_train(job_of("algo=distill", *tiny(llama), task="prompts"))


def test_scalerl_divides_by_the_steps_spread_and_weights_each_prompt_alike():
    from raylrl.algos.losses import token_loss_weights

    groups = []
    for rewards in ([0, 1], [0, 3]):
        groups.append([Reply("policy", "", "stop", reward=reward) for reward in rewards])
    set_group_advantages(groups, job_of("algo=scalerl", "advantage.eps=0").settings)
    # Less their groups' means, the rewards are -0.5, 0.5, -1.5 and 1.5, whose sample deviation is 1.290994.
    advantages = [reply.advantage for reply in groups[0] + groups[1]]
    assert advantages == pytest.approx([-0.387298, 0.387298, -1.161895, 1.161895], abs=1e-6)
    weights = token_loss_weights(torch.tensor([1, 3, 10]), "prompt_mean", groups=torch.tensor([4, 4, 7]))
    assert weights.tolist() == pytest.approx([1 / 8, 1 / 8, 1 / 20])


@pytest.mark.parametrize("rows", [320, 448])
async def test_a_teacher_with_other_spare_rows_reads_every_token_that_it_has(llama, tmp_path, rows):
    model = tiny_model(vocab_size=rows)
    worker = local_worker(job_of(*tiny(llama), *tiny(save(model, tmp_path), "teacher"), task="prompts"))
    reply = Reply("policy", "", "stop", prompt_ids=[0, 7], token_ids=[9, 380, 11, 1])
    found = await worker._context(Item("row", {}), "1-0").model("teacher").logprobs(reply)
    if rows <= 380:
        assert found.pop(1) == -30
        reply.token_ids.remove(380)
    assert found == pytest.approx(reply_logprobs(model, reply).tolist(), abs=1e-4)
