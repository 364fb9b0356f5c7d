"""Finds the settings that a command was given and would not read."""
