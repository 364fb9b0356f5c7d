"""The plan: how much memory and time each of a job's roles needs, and the sizes under which all fit on the GPUs.

A *job* is a task together with its settings.
A *role* is a group of processes that do the same work, such as the policy's learner or the judge's engines.
Its *sizes* are the settings that decide its memory and speed, such as its number of workers or its micro-batch size.
The plan is worked out from the models' configs alone, before any weights load. docs/memory.md describes it for users.

    fitting.py, planning.py, plan.py    the entry point, the choice between layouts, and the result
    proposal.py, colocation.py          the two layouts: roles side by side, and roles that take turns
    whole_gpus.py, spare_gpus.py        the sizes of roles that have GPUs to themselves
    sharing.py                          the sizes of roles that have fractions of a GPU
    refusal.py                          why a job does not fit
    *_options.py                        the sizes that one role could have
    memory.py, step_time.py             the two estimates, whose terms are in the remaining files
"""
