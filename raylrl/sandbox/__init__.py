"""Runs Python programs that a model wrote, under limits and confinement. Each arrow is a new process.

    service (in a Ray actor) -> warm parent -> supervisor, for one run -> the confined program
    raylrl.actors.sandbox       parent.py      supervisor.py              program.py

In this package a "run" is one execution of one program. The parent has the libraries loaded, has none of the user's
environment, and never sees a program, so no run can learn of another. The supervisor stays outside the confinement,
and alone decides how a run ended.
"""
