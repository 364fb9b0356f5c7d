"""The Ray cluster: connecting to it, what it has, and where each role goes."""
