"""Running local functions on the shards of a mesh."""
