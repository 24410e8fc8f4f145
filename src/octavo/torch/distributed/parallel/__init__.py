"""Octavo's modules on a device mesh: tensor, expert and data parallelism."""
