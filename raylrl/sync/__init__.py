"""Moving weights from a learner to its engines."""
