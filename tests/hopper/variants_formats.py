"""The kernels that serve every format."""

import itertools

from octavo.formats import ELEMENTS
from octavo.hopper import decode, encode, fold


def variants():
    yield from itertools.starmap(decode.kernel, itertools.product(ELEMENTS, (False, True)))
    yield from itertools.starmap(encode.kernel, itertools.product(("bf16", "f16", "f32"), (False, True)))
    yield from fold.KERNELS.values()
