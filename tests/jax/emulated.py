"""Has programs for the CPU launch the Hopper kernels on the emulator."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from octavo.jax import bridge, ffi
from tests.emulator import EmulatedDevice

ffi.register(bridge.TARGET, "cpu", bridge.serve)


class Emulated(EmulatedDevice):
    """Runs kernels on a thread of its own, since XLA's threads flush subnormals and a GPU does not."""

    _thread = ThreadPoolExecutor(1)
    # A thread starts with the floating-point mode of the one that makes it.
    _thread.submit(int)

    def _launch(self, *arguments):
        self._thread.submit(super()._launch, *arguments).result()


@contextlib.contextmanager
def _borrowed(frame, size):
    memory = np.full(size + 512, 255, np.uint8)
    yield memory.ctypes.data + -memory.ctypes.data % 512


def stand_in(device, patch=setattr):
    patch(ffi, "borrowed", _borrowed)
    patch(bridge, "refusal", lambda platforms, here=True: None)
    patch(bridge, "devices", lambda: [device])
    patch(bridge, "locate", lambda frame: (device, 0))
