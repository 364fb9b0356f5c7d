"""What a training step costs. docs/measurements.md has the figures and their methods.

`python -m benchmarks.speed` runs the benchmarks that `__main__.py` lists. Each is a function that takes a `Bench`, and
yields the rows of a table as dictionaries.
"""
