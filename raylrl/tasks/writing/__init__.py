"""Collaborative writing with MAGRPO (arXiv 2508.04652): `tldr` and `arxiv`."""
