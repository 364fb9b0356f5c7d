"""What a training step costs. docs/performance.md has the figures and their methods."""
