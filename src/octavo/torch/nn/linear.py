"""Dense and grouped linear modules."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.torch import _private, checks
from octavo.torch.nn import decoding, parameters, sharded
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.patches import describe_recipe
from octavo.torch.ops.dense.api import grouped_linear, linear
from octavo.torch.ops.linear.options import AnyRecipe
from octavo.torch.ops.linear.wgrad import DeferredGradients

# The home of the hook by which a converted layer notices a patch. With no patch, it has nothing to do.
_WATCHER = "octavo.torch.conversion.classes"


class Linear(QuantizedModule, nn.Linear, _private.Shortcut):
    """An `nn.Linear`, with the same parameters and checkpoints, whose GEMMs follow `recipe`.

    Attributes:
        fast_decoding: leaves out the recipe while a model decodes few tokens. It is on in the layers of `convert`,
            which `__init__` does not make.
    """

    fast_decoding = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: AnyRecipe = "fp8_block",
        main_grad: bool = False,
        defer: DeferredGradients | None = None,
    ) -> None:
        parameters.check_sizes(in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.main_grad, self.defer, self.fast_decoding = recipe, main_grad, defer, False

    def forward(self, input: Tensor) -> Tensor:
        if decoding.applies(self, input):
            return decoding.linear(input, self.weight, self.bias)
        if type(input) is not Tensor and hasattr(input, "placements"):
            return sharded.linear(input, self.weight, self.bias, partial(linear, **self._options()))
        return linear(input, self.weight, self.bias, **self._options())

    def _shortcut(self, x: Any, hook: Any) -> Tensor | None:
        if getattr(hook, "__module__", None) != _WATCHER or type(self).forward is not Linear.forward:
            return None
        own = self._parameters
        if "weight" in own and "bias" in own and decoding.applies(self, x):
            return decoding.linear(x, own["weight"], own["bias"])  # type: ignore[arg-type]
        return None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe_recipe(self)}"


class GroupedLinear(QuantizedModule):
    """A linear layer for each group of rows: `weight` [E, N, K] and optional `bias` [E, N]."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: AnyRecipe = "fp8_block",
        main_grad: bool = False,
        defer: DeferredGradients | None = None,
    ) -> None:
        super().__init__()
        parameters.check_sizes(num_groups=num_groups, in_features=in_features, out_features=out_features)
        checks.at_most("num_groups", num_groups, checks.MAX_GROUPS)
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight, self.bias = parameters.stack((num_groups, out_features, in_features), bias, device, dtype)
        self.recipe, self.main_grad, self.defer = recipe, main_grad, defer
        self.reset_parameters()

    def reset_parameters(self) -> None:
        parameters.reset(self.weight, self.bias)

    def forward(self, x: Tensor, group_sizes: Tensor) -> Tensor:
        """[T, K] and sizes [E] -> [T, N]."""
        return grouped_linear(x, self.weight, group_sizes, self.bias, **self._options())

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {describe_recipe(self)}"
        )
