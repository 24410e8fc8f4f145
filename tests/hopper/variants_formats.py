"""The kernels that serve every format."""

import itertools

from octavo.formats import ELEMENTS
from octavo.hopper import decode


def variants():
    yield from itertools.starmap(decode.kernel, itertools.product(ELEMENTS, (False, True)))
