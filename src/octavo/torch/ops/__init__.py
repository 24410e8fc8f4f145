"""One folder an op: `api` validates and differentiates, and each backend has a module with the same functions."""
