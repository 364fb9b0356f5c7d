"""The services that run in Ray actors: engines that sample, scorers, the sandbox, and the clients of remote models."""
