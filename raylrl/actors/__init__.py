"""The services that run in Ray actors: inference engines, scoring models, the code sandbox, and API clients."""
