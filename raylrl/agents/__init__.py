"""Trajectories of several turns: with a task's tools, or from agent code behind an OpenAI-compatible URL."""
