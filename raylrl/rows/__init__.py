"""Turns the files that `data.train` and `data.eval` name into the rows that a run trains and evaluates on.

A *row* is one example of a data set. A *source* is one file, folder or Hugging Face data set of rows. The *task* is the
class that says what a valid row is, how it becomes a prompt, and how replies are scored.

    data.train, data.eval
          │  sources.py       reads each source, or takes its checked rows from the cache
          │  validation.py    has the task check each row, and checks that the row's prompt fits the model's context
          ▼
       Source                 the valid rows of one source
          │  preparation.py   has the task turn raw rows, such as chat logs, into training rows, if there are any
          │  division.py      decides which rows are trained on and which are held out for evaluation
          │  lineage.py       if an earlier run trained the starting model, keeps that run's rows out of the evaluation
          ▼
       Dataset (dataset.py)   the training rows, the evaluation rows and the number of steps

The other files support those stages:

    row_keys.py     computes two hashes of each row: its *identity*, a digest of what the row asks the model, and
                    its *rank*, by which rows are sorted so that the first few can be held out
    cache_keys.py   computes a cache key from everything that checked or prepared rows depend on
    journal.py      records each raw row once it is prepared, so that an interrupted preparation can continue
    examples.py     tokenizes the answers that are written in rows, for SFT, DPO and the SFT warm-up before RL
    spelling.py     hashes rows by their exact text, as release 0.1.0 did, so that its runs keep their held-out rows
    upgrade/        finds out which rows a run of release 0.1.0 trained on and held out

The package `raylrl.data` parses the file formats, and knows nothing of tasks or runs. Neither package loads a model's
weights.
"""
