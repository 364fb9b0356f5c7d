"""What a run keeps: its folder, its lock and its checkpoints. docs/run-folder.md gives the formats."""
