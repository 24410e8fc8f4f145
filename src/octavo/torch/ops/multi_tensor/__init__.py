"""Elementwise work on many tensors at once: scaling, norms and optimiser updates."""
