"""The types of the command line's values. Each names what it expected."""

import argparse
import math
import os
from pathlib import Path


def count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")


def sizes(dimensions: str, text: str) -> tuple[int, ...]:
    """Return a count for each of `dimensions`, such as "M,N,K". Commas or x part them."""
    expected, parts = len(dimensions.split(",")), text.lower().replace("x", ",").split(",")
    if len(parts) != expected:
        raise argparse.ArgumentTypeError(f"expected {expected} sizes, {dimensions}, got {text!r}")
    return tuple(map(count, parts))


def output(text: str) -> Path:
    """Refuse now a file that could not be written after the work."""
    path = Path(text)
    folder = path.resolve().parent
    if not folder.is_dir() or (path.exists() and not path.is_file()):
        raise argparse.ArgumentTypeError(f"expected a regular file in a folder that exists, got {text!r}")
    if not os.access(folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"expected a file in a folder that can be written, got {text!r}")
    return path
