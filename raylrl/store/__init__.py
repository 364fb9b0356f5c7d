"""What a run keeps, on a disk or in a bucket. docs/run-folder.md gives the formats.

run.py                 `Run` ties the rest together: it locks the output, and finds where the run resumes
output.py              where the files go; mirror.py uploads them to a bucket, and node_check.py tests every node
lock.py, budget.py     keep a second run out, and count what the run has spent
folder.py              writes the settings and logs, with samples.py and json_lines.py; rollback.py cuts them back
checkpointer.py        decides when to save; checkpoint_store.py keeps the checkpoints
checkpoints.py         the content of checkpoint.json; shards.py writes and reads the tensors
changes.py, inputs.py  decide whether a run may resume under changed settings and files
fork.py                starts a run from another run's checkpoint
saved_run.py           reads a run's folder; stored_command.py gives its settings to another command
trust.py               records whose stored settings may run code
upgrade.py             brings what release 0.1.0 stored to today's shape, as it is opened
"""
