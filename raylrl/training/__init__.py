"""The driver's side of a run: its policies, stages, batches, evaluation and restarts."""
