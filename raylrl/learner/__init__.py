"""Training one model: packing, log-probs, DeepSpeed and the Ray Train group."""
