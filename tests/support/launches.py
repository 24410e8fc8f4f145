"""Steers and notes the kernels that a test launches, on a real device or on an H100 that runs none of them."""

from typing import Any, NamedTuple

import pytest

from octavo.hopper import replay, tiles
from octavo.torch import bridge
from octavo.torch.triton import devices
from tests.emulator import EmulatedDevice
from tests.support import Target


class Launch(NamedTuple):
    kernel: Any
    """What is compiled: a Hopper `Kernel`, or a Triton function's name and variant."""
    programs: int


def pretend(monkeypatch, backend):
    """Return a target on the CPU that makes an H100's launches and runs none, so that its results mean nothing."""
    monkeypatch.setenv("OCTAVO_BACKEND", backend)
    if backend == "hopper":
        device = EmulatedDevice(132)
        device.bind = lambda launches, stream: lambda: None
        monkeypatch.setattr(bridge, "refusal", lambda where: None)
        monkeypatch.setattr(bridge, "locate", lambda where: (device, 0))
    elif backend == "triton":
        monkeypatch.setattr(pytest.importorskip("octavo.torch.triton.launcher"), "launch", lambda *_: None)
        monkeypatch.setattr(devices, "refusal", lambda where: None)
        monkeypatch.setattr(devices, "capability", lambda where: 90)
    return Target(backend, "cpu")


def force_tile(monkeypatch, tile):
    """Give `tile` to each Hopper GEMM that has a kernel with it, and the square one to the others."""

    def choose(row_tiles, columns, steps, sm_count, column_scales, adding, across=False):
        lacking = (column_scales and tile.passes > 1) or (across and tile == tiles.NARROW)
        return tiles.SQUARE if lacking else tile

    monkeypatch.setattr(tiles, "choose", choose)
    replay.forget()


def watch(monkeypatch, target, note):
    """Call `note` with each `Launch` from now on. A replay's launches count only when they are recorded."""
    if target.backend == "hopper":
        device = bridge.locate(target.ints([]).device)[0]
        bind = device.bind

        def noting(launches, stream):
            for kernel, ctas, _ in launches:
                note(Launch(kernel, ctas))
            return bind(launches, stream)

        monkeypatch.setattr(device, "bind", noting)
        replay.forget()
    elif target.backend == "triton":
        from octavo.torch.triton import launcher

        launch = launcher.launch

        def noting(kernel, device, programs, *arguments):
            note(Launch((kernel.fn.__name__, arguments[-1]), programs))
            launch(kernel, device, programs, *arguments)

        monkeypatch.setattr(launcher, "launch", noting)
