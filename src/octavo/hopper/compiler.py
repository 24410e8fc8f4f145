"""Compile kernels for sm_90a with NVRTC. This needs no GPU."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.hopper import cache
from octavo.hopper.kernel import SOURCES, Kernel

OPTIONS = (b"-arch=sm_90a", b"-std=c++17", b"--ptxas-options=-v")


class Compiled(NamedTuple):
    cubin: bytes
    report: str
    """The assembler's account of registers and spills."""


def _call(function: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc  # Machines without CUDA import this module too.

    error, *values = getattr(nvrtc, function)(*arguments)
    if error:
        raise RuntimeError(f"{function} failed with {error.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}


def _fetch(what: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _compile(name: str, source: str, options: Sequence[bytes], result: str) -> tuple[bytes, str]:
    """Return the `result`, "CUBIN" or "PTX", and the log."""
    headers = _headers()
    program = _call("nvrtcCreateProgram", source.encode(), b"octavo.cu", len(headers), [*headers.values()], [*headers])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), list(options))
        except RuntimeError as error:
            raise RuntimeError(f"{name} did not compile:\n{_fetch('ProgramLog', program).decode()}") from error
        return _fetch(result, program), _fetch("ProgramLog", program).decode().rstrip("\0")
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def release() -> bytes:
    """Return the banner of an empty program. Unlike `version`, it changes with a patch, which may fix a miscompile."""
    return _compile("an empty program", "", (b"-arch=compute_90",), "PTX")[0]


def build(kernel: Kernel) -> Compiled:
    return Compiled(*_compile(kernel.type, kernel.source(), OPTIONS, "CUBIN"))


def cubin(kernel: Kernel) -> bytes:
    """Return the kernel's machine code, from the disk cache if it is there."""
    key = hashlib.sha256(repr((kernel.source(), _headers(), OPTIONS, release())).encode()).hexdigest()
    return cache.fetch(f"{kernel.name}-{key[:32]}", lambda: build(kernel).cubin)
