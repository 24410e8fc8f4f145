"""Lends JAX's buffers and streams to the Hopper kernels."""

from collections.abc import Sequence


def refusal(platforms: Sequence[str]) -> str | None:
    """Return why the Hopper kernels cannot run on these platforms, or None if they can."""
    return "the Hopper kernels are not bound to JAX"
