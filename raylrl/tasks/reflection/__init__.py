"""Reflection (arXiv 2601.02702): after a conversation, write notes on how this user wants to be answered."""
