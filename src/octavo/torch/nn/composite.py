"""The base of modules that are built from quantised ones."""

from typing import Any

from torch import nn

from octavo.torch.nn.base import QuantizedModule
from octavo.torch.ops.linear.options import AnyRecipe
from octavo.torch.ops.linear.wgrad import DeferredGradients


class Composite(nn.Module):
    """Setting `recipe`, `main_grad` or `defer` sets it on every quantised layer inside. Reading gives the first's."""

    @property
    def recipe(self) -> AnyRecipe:
        return self._quantized()[0].recipe

    @property
    def main_grad(self) -> bool:
        return self._quantized()[0].main_grad

    @property
    def defer(self) -> DeferredGradients | None:
        return self._quantized()[0].defer

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("recipe", "main_grad", "defer"):
            for layer in self._quantized():
                setattr(layer, name, value)
        else:
            super().__setattr__(name, value)

    def _quantized(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, QuantizedModule)]
