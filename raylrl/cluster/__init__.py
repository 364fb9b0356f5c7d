"""The Ray cluster: connecting to it, finding what it has, placing roles on it, and keeping their actors alive.

A "role" is a group of processes with one purpose, such as a learner or a model's engines.
"""
