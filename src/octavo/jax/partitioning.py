"""The way from a public op to its local functions, which work on one device's arrays."""

from collections.abc import Callable, Hashable
from typing import Any


def call(function: Callable[..., Any], options: Hashable, *arguments: Any) -> Any:
    """Return `function(options, *arguments)`. The arguments are arrays, `Quantized` values, tuples of them, or None."""
    return function(options, *arguments)
