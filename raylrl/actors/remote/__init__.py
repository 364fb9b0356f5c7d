"""The client of a remote model, which is a model behind an OpenAI-compatible API, such as an LLM judge."""
