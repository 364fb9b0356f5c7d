"""TRL's SFT and DPO losses and gradients on one batch: python -m tests.support.trl_offline_oracle MODEL RESULT"""

import sys
import tempfile

import torch

BETA, MOVED = 0.3, 0.9
ROWS = [
    {"prompt": "the patient has a cough and a fever", "chosen": "is it dry ?", "rejected": "with that question"},
    {"prompt": "is it wet", "chosen": "a fever", "rejected": "the patient has that , or a cough"},
    {"prompt": "a", "chosen": "dry or wet", "rejected": "wet"},
]
TEMPLATE_WITH_NO_BREAK = (  # TRL also teaches what a template writes after a turn's end, which is never sampled.
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def turns(row, **columns):
    said = {name: [{"role": "assistant", "content": row[column]}] for name, column in columns.items()}
    return {"prompt": [{"role": "user", "content": row["prompt"]}], **said}


def run_case(folder, algo, output):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE_WITH_NO_BREAK
    shared = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    if algo == "sft":
        rows = Dataset.from_list([turns(row, completion="chosen") for row in ROWS])
        trainer = trl.SFTTrainer(
            folder, trl.SFTConfig(output, **shared), train_dataset=rows, processing_class=tokenizer
        )
    else:
        rows = Dataset.from_list([turns(row, chosen="chosen", rejected="rejected") for row in ROWS])
        config = trl.DPOConfig(output, beta=BETA, **shared)
        trainer = trl.DPOTrainer(folder, args=config, train_dataset=rows, processing_class=tokenizer)
        for tensor in trainer.model.parameters():
            tensor.data.mul_(MOVED)
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return {"loss": loss.item(), "gradients": {key: tensor.grad for key, tensor in trainer.model.named_parameters()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        torch.save({algo: run_case(sys.argv[1], algo, output) for algo in ("sft", "dpo")}, sys.argv[2])
