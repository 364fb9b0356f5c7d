"""The mathematics of training, as pure functions over tensors: advantages, losses, schedules and truncated sampling."""
