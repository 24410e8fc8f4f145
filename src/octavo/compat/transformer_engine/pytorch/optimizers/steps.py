"""One step of an Octavo optimiser, on state that the caller keeps in TransformerEngine's layout."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.compat.transformer_engine.pytorch.quantized_tensor import QuantizedTensor

# State that is not kept in fp32 is widened for the step, about so many elements at a time.
_WIDENED = 2**26
# After so many steps, Adam's corrections of its moments are exactly one.
_LONG_AGO = 2**30


class Row(NamedTuple):
    """A parameter's plain tensors. An int16 `master` is what an fp32 one has beyond the BF16 parameter's bits."""

    param: Tensor
    grad: Tensor
    moments: dict[str, Tensor]
    master: Tensor | None = None


class Stepper:
    """Keeps the optimiser that steps a caller's own parameters, which then checks only what has changed."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._kept: tuple[list[int], Any, Tensor, Sequence[Tensor]] | None = None

    def adam(
        self, rows: Sequence[Row], step: int | Tensor, corrected: bool, found_inf: Tensor | None = None, **options: Any
    ) -> None:
        """Take step number `step`, which counts from one."""
        self.run(rows, step - 1 if corrected else _LONG_AGO, found_inf, **options)

    @torch.no_grad()
    def run(self, rows: Sequence[Row], taken: int | Tensor, found_inf: Tensor | None, **options: Any) -> None:
        for batch in _batches(rows):
            params, written = [_stepped(row) for row in batch], []
            _, optimizer, counts, each = self._prepared(params, options)
            counts.fill_(taken)
            for row, param, count in zip(batch, params, each, strict=True):
                state = {name: moment.float() for name, moment in row.moments.items()}
                written += [(row.moments[name], wide) for name, wide in state.items() if wide is not row.moments[name]]
                if state:
                    state["step"] = count.to(param.device)
                if row.master is not None and param.dtype != torch.float32:
                    state["master"] = row.master
                optimizer.state[param] = state
            optimizer.step(found_inf=found_inf)
            optimizer.state.clear()  # The caller may move or replace its state.
            for narrow, wide in written:
                narrow.copy_(wide)
            for row, param in zip(batch, params, strict=True):
                _finish(row, param)
            if any(row.param is not param for row, param in zip(batch, params, strict=True)):
                self._kept = None

    def _prepared(self, params: list[Tensor], options: dict[str, Any]) -> tuple[Any, ...]:
        key = [*map(id, params)]
        if self._kept is None or self._kept[0] != key or self._kept[2].device != params[0].device:
            counts = torch.zeros(len(params), dtype=torch.float32, device=params[0].device)
            self._kept = key, self._kind(params, **options), counts, counts.unbind()
        self._kept[1].param_groups[0].update(options)
        return self._kept


def _batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    batch, widened = [], 0
    for row in rows:
        batch.append(row)
        exact = row.param if row.master is None else row.master
        held = exact, *row.moments.values()
        widened += sum(x.numel() for x in held if x.dtype != torch.float32 or isinstance(x, QuantizedTensor))
        if widened >= _WIDENED:
            yield batch
            batch, widened = [], 0
    if batch:
        yield batch


def _follows(row: Row) -> bool:
    """Whether the master is stepped by itself, and then copied to the parameter."""
    return isinstance(row.param, QuantizedTensor) or isinstance(row.master, QuantizedTensor)


def _stepped(row: Row) -> Tensor:
    """Return the tensor that the optimiser is to step, which has the row's gradient and no other."""
    param, master = row.param, row.master
    if master is not None and _follows(row):
        param = master.float()
    elif master is not None and master.dtype == torch.int16:
        param = ((param.view(torch.int16).int() << 16) + master).view(torch.float32)
    elif param.is_leaf and param.grad is row.grad and not hasattr(param, "main_grad"):
        return param
    alias = param.detach()
    alias.grad_dtype = None  # A gradient may be wider than its parameter.
    alias.grad = row.grad
    return alias


def _finish(row: Row, stepped: Tensor) -> None:
    if row.master is None:
        return
    if _follows(row):
        row.param.copy_(stepped)
        if isinstance(row.master, QuantizedTensor):
            row.master.copy_(stepped)
    elif row.master.dtype == torch.int16:
        # The remainder has a sign, so the parameter is the nearest to the master. A GPU's NaN would carry into its own.
        bits = stepped.masked_fill(stepped.isnan(), torch.nan).view(torch.int32)
        row.master.copy_(bits)
        row.param.view(torch.int16).copy_((bits - row.master) >> 16)
    elif row.param.dtype == torch.float32:
        row.master.copy_(row.param)
