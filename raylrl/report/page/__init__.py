"""report.html: one self-contained page, made from what a run folder holds."""
