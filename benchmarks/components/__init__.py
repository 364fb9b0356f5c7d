"""Timings of one component or command of raylrl each, such as the sandbox or the reading of rows."""
