"""GSM8K (arXiv 2110.14168): school word problems, each with a number for its answer."""
