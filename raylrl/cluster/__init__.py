"""The Ray cluster: connecting to it, finding what it has, placing roles on it, and keeping their actors alive."""
