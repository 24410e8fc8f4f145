"""`octavo bench --framework jax`. It needs no PyTorch, and times it too if it is there."""
