"""The row pipeline: from the files that `data.train` and `data.eval` name to the rows that a run trains on.

    data.train, data.eval
          │  sources.py       reads each source (one file, folder or hub data set), or takes it from the cache
          │  validation.py    has the task check each row, and measures each prompt
          ▼
       Source                 the valid rows of one setting
          │  preparation.py   has the task turn any raw logs into rows
          │  division.py      decides which rows are trained on and which are held out for evaluation
          │  lineage.py       keeps rows that an earlier run trained on out of the evaluation
          ▼
       Dataset (dataset.py)   the training rows, the evaluation rows and the number of steps

The other files serve those stages:

    row_keys.py     computes the two numbers that a split needs of each row: its identity and its rank
    cache_keys.py   digests everything that cached rows depend on
    journal.py      records finished work, so that a stopped preparation can go on
    spelling.py     ranks rows by how their file spells them, for the runs that began with that rule
    upgrade/        finds out which rows a run of release 0.1.0 trained on and held out
    examples.py     turns a row's written answers into tokens, for SFT, DPO and the warm-up

`raylrl.data` parses the file formats, and knows nothing of tasks or runs. No model weights are loaded here.
"""
