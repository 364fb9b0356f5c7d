"""What a judge is asked, and how its answer is read. Nothing here makes a call."""
