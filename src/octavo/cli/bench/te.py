"""TransformerEngine as a contender, with its block-scaled FP8 recipe and its default modules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from octavo.cli.bench.case import Contender, layer


def _load() -> tuple[Any, Callable[[], Any]]:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8BlockScaling

    return te, partial(te.autocast, recipe=Float8BlockScaling())


def linear(source: nn.Linear, x: Tensor, dy: Tensor, want: Callable[[], Mapping[str, Tensor]]) -> Contender:
    te, autocast = _load()
    module = te.Linear(source.in_features, source.out_features, bias=source.bias is not None, params_dtype=x.dtype)
    parameters = [getattr(module, name) for name, _ in source.named_parameters()]
    for own, given in zip(parameters, source.parameters(), strict=True):
        own.detach().copy_(given.detach())

    def forward() -> Tensor:
        with autocast():
            return module(x)

    return layer(forward, [x, *parameters], dy, want)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    dy: Tensor,
    want: Callable[[], Mapping[str, Tensor]],
) -> Contender:
    te, autocast = _load()
    experts, parameters = len(down), []

    def grouped_linear(stack: Tensor) -> Any:
        module = te.GroupedLinear(experts, stack.shape[2], stack.shape[1], bias=False, params_dtype=x.dtype)
        for expert, matrix in enumerate(stack.detach()):
            parameters.append(getattr(module, f"weight{expert}"))
            parameters[-1].detach().copy_(matrix)
        return module

    first, second, swiglu = grouped_linear(gate_up), grouped_linear(down), te.ops.SwiGLU()
    pad, unpad = te.Fp8Padding(experts, align_size=16), te.Fp8Unpadding(experts, align_size=16)

    def forward() -> Tensor:
        splits = ids.flatten().bincount(minlength=experts).tolist()
        rows, row_map = te.moe_permute(x, ids.int(), ids.numel(), map_type="index")
        rows, padded = pad(rows, splits)
        with autocast():
            rows = first(rows, padded)
        rows = swiglu(rows)
        with autocast():
            rows = second(rows, padded)
        return te.moe_unpermute(unpad(rows, splits), row_map, merging_probs=weights, map_type="index")

    def want_by_expert() -> dict[str, Tensor]:
        whole = want()
        stacks = {name: stack for name, stack in whole.items() if stack.dim() == 3}
        parts = {f"{name}[{e}]": matrix for name, stack in stacks.items() for e, matrix in enumerate(stack)}
        return {name: tensor for name, tensor in whole.items() if name not in stacks} | parts

    return layer(forward, [x, weights, *parameters], dy, want_by_expert)
