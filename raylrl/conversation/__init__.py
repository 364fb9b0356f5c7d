"""The `Conversation` type, and the one reader of all the layouts in which people save conversations."""
