import pytest

from tests.support.ranks import World


@pytest.fixture(scope="session")
def worlds():
    """Returns the `World` of a size. All tests share it, until one fails."""
    started = {}

    def get(size):
        if size not in started or not started[size].alive:
            started[size] = World(size)
        return started[size]

    yield get
    for world in started.values():
        world.close()


@pytest.fixture(params=[2, 3, 4], ids="{}-ranks".format)
def world(request, worlds):
    return worlds(request.param)
