"""Finds the settings that a user gave a command and that the command would not read. `check.py` is the entry point."""
