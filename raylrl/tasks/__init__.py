"""The Task API, and a folder for each built-in task."""
