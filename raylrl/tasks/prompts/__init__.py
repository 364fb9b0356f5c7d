"""The two tasks that need no class of the user's: `prompts` (task.py) and `environment` (environment.py)."""
