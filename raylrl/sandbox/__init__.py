"""Runs Python programs that a model wrote, under limits and confinement. Each arrow is a new process.

    service (in a Ray actor) -> warm parent -> supervisor, for one run -> the confined program
    raylrl.actors.sandbox       parent.py      supervisor.py              program.py

In this package a "run" is one execution of one program. The parent is "warm" in that it has imported the large
libraries already. It has none of the user's environment variables, and never reads a program, so no run can learn of
another. The supervisor stays outside the confinement, and alone decides how a run ended.
"""
