"""Compile the emulator's runtime, and kernels against it, into a disk cache that processes share."""

import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from octavo.hopper.kernel import SOURCES

_NATIVE = Path(__file__).parent / "native"
_CACHE = Path(tempfile.gettempdir()) / f"octavo-emulator-{os.getuid()}"
_COMMON = "-std=c++17 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi"
# A fortified longjmp refuses to change stacks.
_RUNTIME = "-O3 -U_FORTIFY_SOURCE -fno-semantic-interposition -fno-math-errno"
# The runtime has its own handlers for the sanitiser, so the default libraries are left out.
_KERNEL = (
    "-O1 -fvisibility=hidden -fno-gnu-unique -fno-exceptions -Werror=return-type"
    " -fsanitize=alignment,bounds,shift-exponent -nodefaultlibs -Wl,--no-undefined"
)


def _with_includes(name, text, files):
    """Add a file and all that it includes to `files`. The emulator's headers hide the kernels' own."""
    files[name] = text
    for header in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        if header not in files:
            folder = _NATIVE if (_NATIVE / header).exists() else SOURCES
            _with_includes(header, (folder / header).read_text(), files)
    return files


def _library(name, source, flags, libraries=()):
    files = _with_includes("main.cpp", source, {})
    command = ["g++", *_COMMON.split(), *flags.split(), "main.cpp", *libraries, "-o", "built.so"]
    key = hashlib.sha256(repr((files, command, platform.machine())).encode()).hexdigest()
    path = _CACHE / f"{name}-{key[:24]}.so"
    _CACHE.mkdir(mode=0o700, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
                for file, text in files.items():
                    Path(folder, file).write_text(text)
                result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
                if result.returncode:
                    raise RuntimeError(f"{name} did not compile for the emulator:\n{result.stderr}")
                Path(folder, "built.so").replace(path)
    return path


@functools.cache
def _runtime():
    return _library("runtime", "".join(f'#include "{p.name}"\n' for p in sorted(_NATIVE.glob("*.cpp"))), _RUNTIME)


def kernel_library(kernel):
    """Return the path of a shared library whose `emulate` launches the kernel."""
    source = f'#include "builtins.hpp"\n{kernel.source()}#include "entry.hpp"\n'
    return _library(kernel.name, source, _KERNEL, (str(_runtime()), "-lm", "-lc", "-lgcc"))
