"""A model's files, tokenizer and weights, as engines and learners both see them."""
