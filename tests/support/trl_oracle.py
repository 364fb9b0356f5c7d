"""TRL's own trainers sample, reward and differentiate one batch for each preset. It patches and keeps global state,
so it has a process to itself: python -m tests.support.trl_oracle MODEL RESULT
"""

import sys
import tempfile

import torch

BUDGET, GROUP = 12, 4
CASES = {
    "grpo": {"loss_type": "dapo", "beta": 0.0},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
    "dr_grpo+entropy": {"loss_type": "dr_grpo", "scale_rewards": "none", "entropy_coef": 0.1},
}
# Of the old log-probs, so that some ratios are clipped and some are not.
NOISE = {"gspo": 1e-3, "cispo": 1.5, "rloo": 0.1}


def run_case(folder, name, output):
    import trl
    from datasets import Dataset
    from trl.rewards import get_soft_overlong_punishment

    rewards = []

    def reward(completion_ids, **_):
        rewards.extend(float(sum(ids) % 5) for ids in completion_ids)
        return rewards

    config, kind = (trl.RLOOConfig, trl.RLOOTrainer) if name == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    shared = {"per_device_train_batch_size": 3 * GROUP, "num_generations": GROUP, "max_completion_length": BUDGET}
    shared |= {"use_cpu": True, "bf16": False, "report_to": [], "temperature": 0.8, "gradient_checkpointing": False}
    shared |= {"generation_kwargs": {"sequence_bias": [[[1], 4.0]]}}  # Replies of uneven lengths.
    prompts = [{"prompt": text} for text in ("the patient has", "is it dry", "a") for _ in range(GROUP)]
    functions = [reward]
    if name == "dapo":
        functions.append(get_soft_overlong_punishment(BUDGET, BUDGET // 2))
    trainer = kind(folder, functions, config(output, **shared | CASES[name]), Dataset.from_list(prompts))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    torch.manual_seed(0)
    if name == "rloo":
        for tensor in trainer.ref_model.parameters():
            tensor.data.mul_(0.9)
    batch = trainer._generate_and_score_completions(prompts)

    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
    kept = batch["completion_mask"].bool()
    with torch.no_grad():
        old = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, kept.shape[1])[0]
    old = old + NOISE.get(name, 0.3) * torch.randn_like(old)
    loss = trainer._compute_loss(trainer.model, batch | {"old_per_token_logps": old, "old_logps": (old * kept).sum(1)})
    loss.backward()
    return {
        "prompts": [
            row[seen.bool()].tolist() for row, seen in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        ],
        "replies": [row[seen].tolist() for row, seen in zip(batch["completion_ids"], kept, strict=True)],
        "old": [row[seen] for row, seen in zip(old, kept, strict=True)],
        "rewards": rewards,
        "advantages": batch["advantages"].tolist(),
        "loss": loss.item(),
        "entropy": trainer._metrics["train"]["entropy"][-1],
        "gradients": {key: tensor.grad for key, tensor in trainer.model.named_parameters()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        torch.save({name: run_case(sys.argv[1], name, output) for name in CASES}, sys.argv[2])
