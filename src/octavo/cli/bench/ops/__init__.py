"""The cases of `octavo bench ops`. Each module here is a family, whose `CASES` maps names to builders.

A builder takes (tokens, width), and returns an `octavo.cli.bench.op.Op`.
"""

import importlib
import pkgutil
from collections.abc import Callable

from octavo.cli.bench.op import Op

__all__ = ["Op", "families"]


def families() -> dict[str, dict[str, Callable[[int, int], Op]]]:
    return {m.name: importlib.import_module(f"{__name__}.{m.name}").CASES for m in pkgutil.iter_modules(__path__)}
