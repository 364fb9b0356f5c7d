"""A remote model: one that is served at an OpenAI-compatible URL, such as a judge, and that raylrl only calls."""
