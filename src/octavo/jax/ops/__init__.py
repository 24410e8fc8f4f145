"""One folder an op: `api` checks arguments and defines the gradient, and `local` picks `reference` or `hopper`."""
