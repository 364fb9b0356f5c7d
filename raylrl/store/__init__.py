"""Writes and reads the files that a run keeps, on a disk or in a bucket. docs/run-folder.md gives their formats.

A run's *output* is the folder or bucket that holds those files.

run.py                 `Run` ties the other modules together: it locks the output, and finds the checkpoint to resume
output.py              decides where the files go
mirror.py              uploads the files, if the output is a bucket
node_check.py          checks that every node of the cluster can use the output
lock.py                keeps a second run out of the output
budget.py              counts the hours, GPU hours and judge tokens that the run has spent
folder.py              writes the settings, metrics and sampled replies; samples.py and json_lines.py format the lines
rollback.py            removes what was logged after the checkpoint from which a run resumes
checkpointer.py        decides when to save a checkpoint
checkpoint_store.py    finds, opens and prunes a run's checkpoints
checkpoints.py         defines the content of checkpoint.json
shards.py              writes and reads a checkpoint's tensors
inputs.py              computes digests of the rows, prompts and models that a run depends on
changes.py             decides whether a run may resume although its settings or those digests have changed
fork.py                starts a run from another run's checkpoint
saved_run.py           reads a run's folder
stored_command.py      gives a run's stored settings to a later command
trust.py               records the runs whose stored settings this user allows to run code
upgrade.py             converts what release 0.1.0 stored to the present format, as it is opened
"""
