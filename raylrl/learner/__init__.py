"""The learner, which trains one model: packing, log-probs, losses, DeepSpeed, and the Ray Train workers that run it."""
