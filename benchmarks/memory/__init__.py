"""Measurements of peak memory on a CPU, most of them beside the estimate that raylrl makes before a run."""
