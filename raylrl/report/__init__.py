"""What a run writes down and shows: its metrics, progress line, timeline and page, and W&B and Prometheus."""
