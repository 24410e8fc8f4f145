"""The options that attention has in either framework."""

from octavo.limits import MAX_DIMENSION

Window = tuple[int | None, int | None]


def reach(causal: bool, window: Window | None) -> tuple[int, int]:
    """Return how many keys a query sees to its left and to its right, with -1 for no limit."""
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be a bool, got {type(causal).__name__}")
    if window is None:
        return -1, 0 if causal else -1
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    left, right = (-1 if side is None else side for side in window)
    for side in (left, right):
        if isinstance(side, bool) or not isinstance(side, int):
            raise TypeError(f"each side of window must be an int or None, got {window!r}")
        if side < -1:
            raise ValueError(f"each side of window must be at least 0, or -1 or None for no limit, got {window!r}")
    return min(left, MAX_DIMENSION), 0 if causal else min(right, MAX_DIMENSION)


def positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 < value < 2.0**127:
        raise ValueError(f"{name} must be positive and finite in fp32, got {value}")
    return float(value)
