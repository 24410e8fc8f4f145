"""Make `import transformer_engine` give Octavo's layer, in this process and those that `multiprocessing` starts."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import multiprocessing.spawn
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from octavo.compat import transformer_engine

_OURS = "octavo.compat."
_NAMES = "transformer_engine", "transformer_engine_torch"
# Megatron's output layer needs this part of Apex whenever its other layers add into `main_grad`.
_APEX = "fused_weight_gradient_mlp_cuda"


def install() -> None:
    """Answer to TransformerEngine's import name and package metadata. Call it before importing what uses them."""
    for name in _NAMES:
        module = sys.modules.get(name)
        if module is not None and module is not sys.modules.get(_OURS + name):
            raise RuntimeError(f"{name} is already imported, as {module!r}: call octavo.compat.install() before that")
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    # A spawned process imports the script again, after it has unpickled this data.
    prepared = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepared(name), "octavo": _InstallOnArrival()}


class _InstallOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Gives each of our modules a second name. Loading it twice would make two of each class, and two autocasts."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        answers = name.partition(".")[0] in _NAMES or (name == _APEX and PathFinder.find_spec(name) is None)
        ours = importlib.util.find_spec(_OURS + name) if answers else None
        if ours is None:
            return None
        return ModuleSpec(name, self, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "transformer_engine" and importlib.util.find_spec("torch") is not None:
            # All at once, since an import from inside the package would not come through here.
            package = importlib.import_module(f"{transformer_engine.__name__}.pytorch")
            for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                _adopt(importlib.import_module(found.name))
            _adopt(package)
            importlib.import_module(f"{_OURS}internals").add()
        _adopt(importlib.import_module(_OURS + module.__name__))

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Answer only those who ask by name, so that no list of the installed packages has it."""
        if re.sub(r"[-.]", "_", getattr(context, "name", None) or "").lower() == "transformer_engine":
            yield _Distribution()


def _adopt(module: ModuleType) -> None:
    """Enter a module under its other name. Clients tell TransformerEngine's layers by their `__module__`."""
    name = module.__name__.removeprefix(_OURS)
    sys.modules[name] = module
    for value in list(vars(module).values()):
        if isinstance(value, type) and value.__module__ == module.__name__ and ".pytorch" in name:
            value.__module__ = name


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Name: transformer_engine\nVersion: {transformer_engine.__version__}\nSummary: Octavo's layer\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path
