"""The optimisers, and the checks of their options."""

import math
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo.torch.ops.multi_tensor.reference import Update
from octavo.torch.optim import state
from octavo.torch.optim.base import Group, Optimizer

# A schedule may be a table of NumPy's numbers.
_NUMBERS = int, float, Real


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with fp32 masters and moments. With `decoupled_weight_decay=False` it is `Adam`.

    Args:
        state_bits: 32; or 8, which holds 3.25 bytes for each element of a BF16 parameter in place of 12.
        max_grad_norm: clips the gradients of all groups and shards together to this norm, as they are read. A norm
            that is not finite skips the step. See `grad_norm` and `skipped_steps`.
        norm_group: a process group whose ranks hold different parameters, such as a pipeline's, for the norm to span.
    """

    _MOMENTS = state.FLOATS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        state_bits: int = 32,
        max_grad_norm: float | None = None,
        norm_group: Any = None,
        **switches: bool | None,
    ) -> None:
        _check_switches(switches, "amsgrad", "capturable")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay}
        # `torch.distributed.checkpoint` wants to find each of a group's keys, which older checkpoints would lack.
        defaults |= {} if state_bits == 32 else {"state_bits": state_bits}
        super().__init__(params, defaults, _limit(max_grad_norm, norm_group), norm_group)

    def _settings(self, group: Group) -> Update:
        if group.get("amsgrad"):
            raise ValueError("amsgrad must be False, since this AdamW keeps no maximum")
        if not group.get("bias_correction", True):
            raise ValueError("bias_correction must be True, since this AdamW always corrects")
        if (bits := group.get("state_bits", 32)) not in (8, 32):
            raise ValueError(f"state_bits must be 8 or 32, got {bits!r}")
        if not isinstance(group["betas"], (tuple, list)) or len(group["betas"]) != 2:
            raise TypeError(f"betas must be two numbers, got {group['betas']!r}")
        beta1, beta2 = (_number("each of betas", beta, 1) for beta in group["betas"])
        eps, decay = _number("eps", group["eps"]), _number("weight_decay", group["weight_decay"])
        decoupled, maximize = bool(group["decoupled_weight_decay"]), bool(group["maximize"])
        return Update("adam", _rate(group["lr"]), beta1, beta2, eps, decay, decoupled, False, maximize)

    def _moments(self, group: Group) -> tuple[str, ...]:
        return state.CODED if group.get("state_bits") == 8 else state.FLOATS


class SGD(Optimizer):
    """`torch.optim.SGD`, with fp32 masters and momentum. `max_grad_norm` and `norm_group` are as in `AdamW`."""

    _MOMENTS = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        norm_group: Any = None,
        **switches: bool | None,
    ) -> None:
        _check_switches(switches)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(params, defaults, _limit(max_grad_norm, norm_group), norm_group)

    def _settings(self, group: Group) -> Update:
        momentum, dampening, decay = (_number(name, group[name]) for name in ("momentum", "dampening", "weight_decay"))
        if group.get("state_bits", 32) != 32:
            raise ValueError("state_bits must be 32 for SGD, which has no other form")
        nesterov, maximize = bool(group["nesterov"]), bool(group["maximize"])
        if nesterov and (dampening or not momentum):
            raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum} and {dampening}")
        return Update("sgd", _rate(group["lr"]), momentum, dampening, 0.0, decay, False, nesterov, maximize)

    def _moments(self, group: Group) -> tuple[str, ...]:
        return self._MOMENTS if group["momentum"] else ()


def _check_switches(switches: dict[str, bool | None], *more: str) -> None:
    """Take PyTorch's other keywords. Those that choose among its implementations have nothing to choose here."""
    for name, value in switches.items():
        if name not in ("fused", "foreach", "differentiable", *more):
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value and name in ("amsgrad", "differentiable"):
            raise ValueError(f"{name} must be False; use torch.optim for it")


def _number(name: str, value: object, limit: float = math.inf) -> float:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= (number := float(value)) < limit:
        raise ValueError(f"{name} must be in [0, {limit}), got {value}")
    return number


def _rate(lr: object) -> float:
    if not isinstance(lr, Tensor):
        return _number("lr", lr)
    if lr.numel() != 1:
        raise ValueError(f"lr must have one element, got shape {list(lr.shape)}")
    return 0.0


def _limit(max_grad_norm: object, norm_group: Any) -> float | None:
    if max_grad_norm is None:
        if norm_group is not None:
            raise ValueError("norm_group needs a max_grad_norm")
        return None
    if not isinstance(max_grad_norm, _NUMBERS):
        raise TypeError(f"max_grad_norm must be a number or None, got {type(max_grad_norm).__name__}")
    if not float(max_grad_norm) > 0:
        raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, got {max_grad_norm}")
    return float(max_grad_norm)
