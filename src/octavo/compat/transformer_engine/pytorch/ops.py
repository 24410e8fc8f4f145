"""The simplest of TransformerEngine's operations, as ordinary modules. Nothing fuses across them."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import octavo.torch as ot
from octavo.activations import Activation
from octavo.compat.transformer_engine._unsupported import absent, check
from octavo.compat.transformer_engine.pytorch.module import linear
from octavo.compat.transformer_engine.pytorch.module.norms import LayerNorm, RMSNorm

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "ClampedSwiGLU",
    "FusibleOperation",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]


def __getattr__(name: str) -> Any:
    absent(f"ops.{name}", "use Linear, LayerNormLinear and LayerNormMLP, or the fused layers of octavo.torch")


class FusibleOperation(nn.Module):
    pass


class Sequential(nn.Sequential):
    pass


class Linear(linear.Linear, FusibleOperation):
    """The module of that name, with an operation's arguments and PyTorch's initial weights."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Any = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        if tensor_parallel_mode is not None and tensor_parallel_group is None:
            tensor_parallel_group = torch.distributed.group.WORLD
        super().__init__(
            in_features,
            out_features,
            sequence_parallel,
            accumulate_into_main_grad,
            tensor_parallel_group,
            get_rng_state_tracker=rng_state_tracker_function,
            init_method=functools.partial(nn.init.kaiming_uniform_, a=5**0.5),
            bias=bias,
            params_dtype=dtype,
            parallel_mode=tensor_parallel_mode,
            device=device,
        )


class L2Normalization(FusibleOperation):
    """x / sqrt(sum of x^2 + eps), along the last axis."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        size = input.shape[-1]
        weight = input.new_full((size,), size**-0.5, dtype=torch.float32)
        y: Tensor = ot.rms_norm(input, weight, eps=self.eps / size)
        return y


class _Activation(FusibleOperation):
    _NAME: ClassVar[str]

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        check(locals())
        super().__init__()
        self._function = Activation.named(self._NAME)

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = ot.activation(input, self._function)
        return y


class ClampedSwiGLU(_Activation):
    _NAME = "clamped_swiglu"

    def __init__(
        self, *, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self._function = dataclasses.replace(self._function, limit=limit, alpha=alpha, offset=glu_linear_offset)


class GELU(_Activation):
    _NAME = "gelu"


class QGELU(_Activation):
    _NAME = "qgelu"


class ReLU(_Activation):
    _NAME = "relu"


class SReLU(_Activation):
    _NAME = "srelu"


class SiLU(_Activation):
    _NAME = "silu"


class GLU(_Activation):
    _NAME = "glu"


class GEGLU(_Activation):
    _NAME = "geglu"


class QGEGLU(_Activation):
    _NAME = "qgeglu"


class ReGLU(_Activation):
    _NAME = "reglu"


class SReGLU(_Activation):
    _NAME = "sreglu"


class SwiGLU(_Activation):
    _NAME = "swiglu"
