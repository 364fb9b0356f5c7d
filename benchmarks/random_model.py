"""The names that the CUDA tests import from here. They are defined in tests/support."""

from tests.support.learn2ask_tokenizer import LEARNED_TOKENS, TASK, task_tokenizer

__all__ = ["LEARNED_TOKENS", "TASK", "task_tokenizer"]
