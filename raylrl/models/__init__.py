"""A model's files, tokenizer, chat template and weights, handled alike for the engines and for the learners.

An engine is a process that samples from a model. A learner is a process that trains one.
"""
