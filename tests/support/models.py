"""Tiny models for particular tests."""

import torch

from raylrl.commands.selftest.tiny import EOS, tiny_model, tiny_tokenizer
from raylrl.models.miniature import miniature_config, random_model
from tests.support.families import config_of

CALL = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
BROKEN_CALL = '<tool_call>{"name": "add", "arguments": {"a": 2,</tool_call>'


def save_caller(folder):
    """A random model that often calls a tool: a whole call is one token, which it favours, as it does the end."""
    model = tiny_model(tie_word_embeddings=False)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([CALL, BROKEN_CALL])
    model.model.embed_tokens.weight.data[:, 0] = 12  # So that one feature acts as the head's bias.
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[[EOS, *tokenizer.convert_tokens_to_ids([CALL, BROKEN_CALL])], 0] = torch.tensor(
        [1, 1, 0.7]
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def miniature_of(family, **changes):
    """A tiny random model of a family in `tests.support.families`. Its window, if it has one, is 8 tokens."""
    config = miniature_config(config_of(family))
    config.get_text_config().update(changes)
    return random_model(config)


def leaky_model(monkeypatch):
    """Its feed-forward layers also read the token before, which in a pack may be another branch's."""
    from transformers.models.helium.modeling_helium import HeliumMLP

    plain_forward = HeliumMLP.forward

    def leaky_forward(self, hidden):
        token_before = torch.nn.functional.pad(hidden, (0, 0, 1, -1))
        return plain_forward(self, hidden + token_before)

    monkeypatch.setattr(HeliumMLP, "forward", leaky_forward)
    return tiny_model("helium", head_dim=16)


def gap(first, second):
    return (torch.as_tensor(first) - torch.as_tensor(second)).abs().max().item()
