"""Prompts from a file, with reward functions or a rubric: a task that needs no class."""
