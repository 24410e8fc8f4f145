"""The disk cache of compiled kernels."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import octavo
from octavo.hopper import cache, compiler, groups

PAYLOAD = bytes(range(256)) * 4096
# Each process stops inside `make` until it is told to go on, so that all miss the cache and then write at once.
RACER = """
import sys
from octavo.hopper import cache

def make():
    print("missed", flush=True)
    sys.stdin.read()
    return bytes(range(256)) * 4096

payload = cache.fetch("entry", make)
assert payload == bytes(range(256)) * 4096
for _ in range(20):
    assert cache.fetch("entry", lambda: b"found damaged") == payload
"""
# Past the limit on a file's size, the system ends the process in the middle of its write.
KILLED = """
import resource, signal
from octavo.hopper import cache

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
cache.fetch("entry", lambda: bytes(range(256)) * 4096)
"""
READER = """
import os, warnings
from octavo.hopper import cache

if os.geteuid() == 0:  # Permissions do not stop the superuser.
    os.setuid(65534)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(cache.fetch("warm", lambda: b"rebuilt"), len(caught), cache.fetch("cold", lambda: b"built"), len(caught))
"""


def python(script):
    environment = os.environ | {"PYTHONPATH": str(Path(octavo.__file__).parents[1])}
    command = [sys.executable, "-B", "-Werror", "-c", script]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def test_eight_processes_race_in_a_cold_cache(folder):
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(python(RACER)) for _ in range(8)]
        assert [racer.stdout.readline() for racer in racers] == [b"missed\n"] * 8
        for racer in racers:
            racer.stdin.close()
        assert [racer.wait(60) for racer in racers] == [0] * 8
    assert [path.name for path in folder.iterdir()] == ["entry"]
    assert cache.fetch("entry", pytest.fail) == PAYLOAD


@pytest.mark.parametrize(
    "damage",
    [lambda e: b"", lambda e: e[:9], lambda e: e[:32], lambda e: e[:-1], lambda e: e[:99] + b"?" + e[100:]],
    ids=["empty", "half-a-digest", "no-payload", "truncated", "one-byte-changed"],
)
def test_a_damaged_entry_is_rebuilt_once(folder, damage):
    make, path = mock.Mock(return_value=PAYLOAD), folder / "entry"
    cache.fetch("entry", make)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("entry", make) == cache.fetch("entry", make) == PAYLOAD
    assert make.call_count == 2


@pytest.mark.parametrize("obstacle", ["a file for a folder", "a folder for the entry"])
def test_an_unwritable_cache_warns_and_leaves_nothing(folder, obstacle):
    # Permissions would not stop the superuser.
    if obstacle == "a file for a folder":
        folder.parent.touch()
    else:
        (folder / "entry").mkdir(parents=True)
    with pytest.warns(UserWarning, match="OCTAVO_CACHE_DIR"):
        assert cache.fetch("entry", lambda: PAYLOAD) == PAYLOAD
    assert not list(folder.parents[1].rglob("*.partial"))


def test_a_process_killed_while_writing_leaves_no_entry(folder):
    with python(KILLED) as process:
        assert process.wait(60) == -signal.SIGXFSZ
    assert [(path.suffix, path.stat().st_size) for path in folder.iterdir()] == [(".partial", 4096)]
    assert cache.fetch("entry", lambda: PAYLOAD) == cache.fetch("entry", pytest.fail) == PAYLOAD


def test_a_read_only_home_serves_what_it_has_and_warns_of_the_rest(monkeypatch):
    for name in ("OCTAVO_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    # Not under tmp_path, which only its owner can enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        monkeypatch.setenv("HOME", home)
        cache.fetch("warm", lambda: b"stored")
        for path in (*Path(home).rglob("*"), Path(home)):
            path.chmod(0o555)
        with python(READER) as process:
            assert process.communicate(timeout=60)[0] == b"b'stored' 0 b'built' 1\n"


def test_the_compilers_release_names_its_patch():
    pytest.importorskip("cuda.bindings.nvrtc")
    assert re.search(rb"V%d\.%d\.\d+" % compiler.version(), compiler.release())


def test_the_default_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "xdg" / "octavo"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == tmp_path / ".cache" / "octavo"


@pytest.mark.parametrize("change", ["kernel", "header", "options", "release"])
def test_all_that_shapes_the_code_is_in_the_key(monkeypatch, change):
    kernel, headers = groups.PLAN, compiler._headers()
    monkeypatch.setattr(compiler, "release", lambda: b"V13.0.48")
    monkeypatch.setattr(compiler, "build", mock.Mock(side_effect=[compiler.Compiled(c, "") for c in (b"old", b"new")]))
    assert compiler.cubin(kernel) == compiler.cubin(kernel) == b"old"
    if change == "kernel":
        kernel = kernel._replace(threads=512)
    elif change == "header":
        monkeypatch.setattr(compiler, "_headers", lambda: headers | {b"types.cuh": headers[b"types.cuh"] + b"\n"})
    elif change == "options":
        monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, b"-lineinfo"))
    else:
        monkeypatch.setattr(compiler, "release", lambda: b"V13.0.88")
    assert compiler.cubin(kernel) == b"new"
