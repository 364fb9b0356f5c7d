"""The parts of a run around the RL loop."""
