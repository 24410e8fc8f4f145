"""The disk cache of compiled kernels, which any number of processes may share.

An entry is a SHA-256 digest followed by its payload, and appears by an atomic rename. There are no locks: processes
that race compile the same bytes, and none can be left waiting for one that died.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("OCTAVO_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "octavo"  # noqa: PTH111


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the named entry, making and storing it if it is missing or damaged."""
    path = directory() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            return entry[_DIGEST_BYTES:]
    payload = make()
    partial = path.with_name(f"{name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        warnings.warn(
            f"Octavo cannot store kernels in {path.parent} ({error.strerror}), so each process compiles them anew. "
            "Set OCTAVO_CACHE_DIR to a writable directory.",
            stacklevel=1,
        )
    return payload
