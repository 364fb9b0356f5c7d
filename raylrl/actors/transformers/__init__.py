"""The engine that samples with plain transformers, which is the default without a GPU."""
