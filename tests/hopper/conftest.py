import copy
import functools

import pytest

from octavo.hopper import replay
from octavo.hopper.arrays import Context
from octavo.torch import bridge
from tests.support import launches


@pytest.fixture
def context(hopper_target, dirty):
    """Where to call launch code directly. Each scratch array's `owner` is its tensor."""
    device = hopper_target.ints([]).device
    return Context(*bridge.locate(device), functools.partial(bridge._empty, device))


@pytest.fixture
def with_sm_count(context):
    def make(sm_count):
        device = copy.copy(context.device)
        device.sm_count = sm_count
        return context._replace(device=device)

    return make


@pytest.fixture
def force_tile(monkeypatch):
    """Returns a function that makes every plain GEMM use one tile."""
    yield functools.partial(launches.force_tile, monkeypatch)
    replay.forget()
