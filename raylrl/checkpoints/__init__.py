"""What a run keeps so that it can go on: the format, and its readers and writers. docs/recovery.md describes it."""
