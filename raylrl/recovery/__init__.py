"""What keeps a run alive, and what ends it in good order."""
