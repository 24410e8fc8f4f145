"""Steers and notes the kernels that a test launches, on a real device or on an H100 that runs none of them."""

from typing import Any, NamedTuple

import pytest
import torch

from octavo.hopper import program, tiles
from octavo.torch import bridge
from octavo.torch.quantized import take_apart
from octavo.torch.triton import devices
from tests.emulator import EmulatedDevice
from tests.support import Target


class Launch(NamedTuple):
    kernel: Any
    """What is compiled: a Hopper `Kernel`, or a Triton function's name and variant."""
    programs: int


def forget():
    """Drop every program, so that the next calls are traced."""
    program.variants.cache_clear()


def pretend(monkeypatch, backend):
    """Return a target on the CPU that makes an H100's launches and runs none, so that its results mean nothing."""
    monkeypatch.setenv("OCTAVO_BACKEND", backend)
    if backend == "hopper":
        device = EmulatedDevice(132)
        device.launcher = lambda kernel, arguments: lambda ctas, stream: None
        monkeypatch.setattr(bridge, "refusal", lambda where: None)
        monkeypatch.setattr(bridge, "locate", lambda where: (device, 0))
    elif backend == "triton":
        monkeypatch.setattr(pytest.importorskip("octavo.torch.triton.launcher"), "launch", lambda *_: None)
        monkeypatch.setattr(devices, "refusal", lambda where: None)
        monkeypatch.setattr(devices, "capability", lambda where: 90)
    return Target(backend, "cpu")


def force_tile(monkeypatch, tile):
    """Give `tile` to each Hopper GEMM that has a kernel with it, and the square one to the others."""

    def choose(row_tiles, columns, steps, sm_count, column_scales, adding, mn_major=False):
        lacking = (column_scales and tile.passes > 1) or (mn_major and tile == tiles.NARROW)
        return tiles.SQUARE if lacking else tile

    monkeypatch.setattr(tiles, "choose", choose)
    forget()


def watch(monkeypatch, target, note):
    """Call `note` with each `Launch` from now on."""
    if target.backend == "hopper":
        device = bridge.locate(target.ints([]).device)[0]
        make = device.launcher

        def noting(kernel, arguments):
            launch = make(kernel, arguments)
            return lambda ctas, stream: (note(Launch(kernel, ctas)), launch(ctas, stream))

        monkeypatch.setattr(device, "launcher", noting)
        forget()
    elif target.backend == "triton":
        from octavo.torch.triton import launcher

        launch = launcher.launch

        def noting(kernel, device, programs, *arguments):
            note(Launch((kernel.fn.__name__, arguments[-1]), programs))
            launch(kernel, device, programs, *arguments)

        monkeypatch.setattr(launcher, "launch", noting)


def traces(monkeypatch):
    """Return a list that gains each program traced from now on."""
    traced, finish = [], program.Context.finish
    monkeypatch.setattr(program.Context, "finish", lambda *given: traced.append(finish(*given)) or traced[-1])
    return traced


class Eager:
    """Stands in for a `Context`. It takes plain numbers, launches at once, and keeps the tensor of each array."""

    def __init__(self, where):
        self._where, self._tensors = where, {}
        self.sm_count, self.spare_sms = bridge.locate(where)[0].sm_count, 0

    def empty(self, shape, dtype):
        return self.array(torch.empty(shape, dtype=bridge.DTYPES[dtype], device=self._where))

    def array(self, tensor):
        self._tensors[tensor.data_ptr()] = tensor
        return bridge.array(tensor)

    def tensor(self, array):
        """Return the whole tensor at whose start an array lies."""
        return self._tensors[array.pointer]

    def launch(self, *arguments, **options):
        context = program.Context(self.sm_count)
        context.launch(*arguments, **options)
        bridge.finish(context, self._where, [])(*bridge.locate(self._where), [])


def scaled(q):
    """Return a `Quantized` as an `Eager` takes it."""
    parts, rest = take_apart(q)
    return bridge.scaled([None if part is None else bridge.array(part) for part in parts], rest)
