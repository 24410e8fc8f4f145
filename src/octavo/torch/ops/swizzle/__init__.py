"""The order in which Blackwell's tensor cores read block scales."""
