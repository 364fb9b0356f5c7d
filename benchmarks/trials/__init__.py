"""Trials, which measure no speed. Each puts raylrl through something hard, and reports whether it held up."""
