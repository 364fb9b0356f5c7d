"""One type for a conversation, and the one reader of the layouts that people save conversations in."""
