"""The tasks that the speed benchmarks train on. A run loads each by its path, as it would the file of a user."""
