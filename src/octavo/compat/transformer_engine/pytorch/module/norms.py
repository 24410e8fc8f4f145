"""The norm modules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check
from octavo.compat.transformer_engine.pytorch.module.base import Device, Module
from octavo.compat.transformer_engine.pytorch.quantized_tensor import plain


class _Norm(Module):
    weight: Tensor

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int = 0,
    ) -> None:
        check(locals())
        size = hidden_size if normalized_shape is None else normalized_shape
        if size is None or (normalized_shape is not None and hidden_size is not None):
            raise ValueError(f"give one of normalized_shape and hidden_size, got {normalized_shape} and {hidden_size}")
        if dtype is not None and params_dtype is not None:
            raise ValueError("params_dtype is another name for dtype, got both")
        super().__init__(device, dtype or params_dtype)
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, sequence_parallel
        shape = tuple(size) if isinstance(size, Iterable) else (size,)
        marks = {} if sequence_parallel is None else {"sequence_parallel": sequence_parallel}
        self._parameter("weight", shape, nn.init.zeros_ if zero_centered_gamma else nn.init.ones_, **marks)
        if isinstance(self, LayerNorm):
            self._parameter("bias", shape, nn.init.zeros_, **marks)

    def _normalise(self, op: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        shape = self.weight.shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"input must end in the shape {list(shape)}, got {list(x.shape)}")
        rows = plain(x).flatten(-len(shape))
        y: Tensor = op(rows, *[p.flatten() for p in parameters], eps=self.eps, zero_centered=self.zero_centered_gamma)
        return y if len(shape) == 1 else y.view(x.shape)


class LayerNorm(_Norm):
    """`octavo.torch.layer_norm` over the axes of `normalized_shape`."""

    bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self._normalise(ot.layer_norm, input, self.weight, self.bias)


class RMSNorm(_Norm):
    """`octavo.torch.rms_norm` over the axes of `normalized_shape`."""

    def forward(self, input: Tensor) -> Tensor:
        return self._normalise(ot.rms_norm, input, self.weight)
