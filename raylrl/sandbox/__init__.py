"""Runs a model's Python. Each arrow is a new process.

service (in a Ray actor) -> warm parent -> supervisor, for one run -> the confined program

The parent has the libraries loaded, an empty environment, and never sees a program, so no run can learn of another.
The supervisor stays outside the confinement, and alone decides how a run ended.
"""
