"""The multi-tensor ops, on tokens x width BF16 elements in eight tensors of uneven sizes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Function, Op, errors
from octavo.torch import optim
from octavo.torch.ops.multi_tensor import reference
from octavo.torch.ops.multi_tensor.api import l2_norm, scale_tensors
from octavo.torch.ops.multi_tensor.reference import Update

_LR, _MOMENTUM = 0.1, 0.9
# The optimisers' settings as the reference takes them. Each case's check holds them to PyTorch's own.
_ADAMW = Update("adam", _LR, 0.9, 0.999, 1e-8, 0.01, decoupled=True, nesterov=False, maximize=False)
_SGD = Update("sgd", _LR, _MOMENTUM, 0.0, 0.0, 0.0, decoupled=False, nesterov=False, maximize=False)


def _tensors(tokens: int, width: int) -> list[Tensor]:
    bounds = [tokens * share // 32 for share in (1, 2, 4, 6, 10, 16, 24)]
    return [part.clone() for part in normal(tokens, width).tensor_split(bounds) if len(part)]


def _scale(tokens: int, width: int) -> Op:
    def octavo(*tensors: Tensor) -> tuple[Tensor, ...]:
        results, flag = scale_tensors(tensors, 0.3)
        return *results, flag.view(1)

    def plain(*tensors: Tensor) -> tuple[Tensor, ...]:
        results = [(x.float() * 0.3).to(x.dtype) for x in tensors]
        return *results, torch.stack([~y.isfinite().all() for y in results]).any().float().view(1)

    return Op(_tensors(tokens, width), octavo, plain, 4 * tokens * width)


def _norm(tokens: int, width: int) -> Op:
    def plain(*tensors: Tensor) -> Tensor:
        return torch.stack([reference.norm(x) for x in tensors]).norm().view(1)

    return Op(_tensors(tokens, width), lambda *tensors: l2_norm(tensors).view(1), plain, 2 * tokens * width, limit=1e-5)


def _step(tokens: int, width: int, *, name: str, settings: Update, moments: tuple[str, ...], **options: Any) -> Op:
    params = [nn.Parameter(x) for x in _tensors(tokens, width)]
    for param in params:
        param.grad = normal(*param.shape)
    optimizer = getattr(optim, name)(params, _LR, **options)
    optimizer.step()
    states, keys = [optimizer.state[param] for param in params], ("master", *(*moments, None)[:2], "step")
    rows: list[Any] = [(p.detach(), p.grad, *map(s.get, keys)) for p, s in zip(params, states, strict=True)]

    def plain() -> None:
        for row in rows:
            row[-1].add_(1)
            arguments: Any = (*row, None, None, None, settings)
            reference.update(*arguments)

    def check(function: Function) -> dict[str, float]:
        """Take one step from the same state as PyTorch's own optimiser does on the masters."""
        masters = [state["master"].clone() for state in states]
        peer = getattr(torch.optim, name)(masters, _LR, **options)
        for master, param, state in zip(masters, params, states, strict=True):
            master.grad = param.grad.float()  # type: ignore[union-attr]
            peer.state[master] = {key: state[key].clone() for key in moments} | {"step": state["step"].cpu() + 0}
        peer.step(), function()
        return errors([state["master"] for state in states], masters, 1e-5)

    # The gradient is read; the parameter, its master and the moments are read and written.
    each = 2 + 2 * (2 + 4 + 4 * len(moments))
    return Op((), optimizer.step, plain, each * tokens * width, check=check)


CASES = {
    "scale-tensors": _scale,
    "l2-norm": _norm,
    "adamw": partial(_step, name="AdamW", settings=_ADAMW, moments=("exp_avg", "exp_avg_sq")),
    "sgd": partial(_step, name="SGD", settings=_SGD, moments=("momentum_buffer",), momentum=_MOMENTUM),
}
