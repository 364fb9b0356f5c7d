"""What a training step costs. docs/measurements.md has the figures and their methods."""
