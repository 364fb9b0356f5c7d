"""Finds out which rows a run of release 0.1.0 trained on and held out, so that none moves between the two.

That release recorded only the rule by which it held rows out. It also differs from today's in three ways: it compared
rows by their exact text (`raylrl.rows.spelling`), it missed some overlaps between training and evaluation, and its
validation accepted a different set of rows. `raylrl.store.upgrade` upgrades the run's files as they are opened. This
package does the rest, which needs the rows themselves.

    state.py        `upgraded_state` upgrades the state of a run that resumes, once its rows are read
    rules.py        `division_by_earlier_rules` tries each rule of that release, until one gives the digest of the
                    training rows that the run's checkpoint has
    ancestors.py    `rows_trained_without_record` gives the rows that a 0.1.0 run trained on, for a new run that starts
                    from its checkpoint or from a model that it saved

    earlier_run.py  reads what the run's folder tells of its rows
    carry_over.py   divides the rows if no rule can, because validation now accepts different rows of the same files

The rest of the row pipeline calls only the three functions named above.
"""
