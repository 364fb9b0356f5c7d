"""Tiny models for particular tests."""

import torch

from raylrl.commands.selftest.tiny import EOS, tiny_model, tiny_tokenizer

CALL = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
BROKEN_CALL = '<tool_call>{"name": "add", "arguments": {"a": 2,</tool_call>'


def save_caller(folder):
    """A random model that often calls a tool: a whole call is one token, which it favours, as it does the end."""
    model, tokenizer = tiny_model(tie_word_embeddings=False), tiny_tokenizer()
    tokenizer.add_tokens([CALL, BROKEN_CALL])
    model.model.embed_tokens.weight.data[:, 0] = 12  # So that one feature acts as the head's bias.
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[[EOS, *tokenizer.convert_tokens_to_ids([CALL, BROKEN_CALL])], 0] = torch.tensor(
        [1, 1, 0.7]
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def gap(first, second):
    return (torch.as_tensor(first) - torch.as_tensor(second)).abs().max().item()
