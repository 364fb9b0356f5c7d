"""Finds out which rows a run of release 0.1.0 trained on and held out, so that no row changes sides.

That release recorded only the rule by which it held rows out. It named rows by their spelling (`raylrl.rows.spelling`),
missed some overlaps between training and evaluation, and took other rows to be valid. `raylrl.store.upgrade` upgrades
the run's files as they are opened. This package does the rest, which needs the rows themselves.

    state.py        `upgraded_state` upgrades the state of a run that resumes, once its rows are read
    rules.py        `division_by_earlier_rules` tries each rule of that release, until one gives the run's layout
    ancestors.py    `rows_trained_without_record` gives the rows behind a fork's parent or an export

    earlier_run.py  reads what the run's folder tells of its rows
    carry_over.py   divides the rows if no rule can, because other rows of the same files are valid today

The rest of the row pipeline calls only the three functions named above.
"""
