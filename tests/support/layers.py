"""Inputs for the differentiable ops, and a model made of every module."""

import functools

import torch

import octavo.torch as ot
from tests.support import BF16, FP32


def linear_inputs(target, rows=150, k=200, n=136, sizes=None, dtype=BF16, bias=True, spread=3):
    """Return the inputs of `linear`, or with `sizes` of `grouped_linear`, and a dy."""
    stack, like = () if sizes is None else (len(sizes),), {"dtype": dtype, "spread": spread}
    inputs = {"x": target.uneven(rows, k, **like), "weight": target.uneven(*stack, n, k, **like)}
    if bias:
        inputs["bias"] = target.randn(*stack, n, dtype=dtype)
    if sizes is not None:
        inputs["group_sizes"] = target.ints(sizes)
    return inputs, target.uneven(rows, n, **like)


# A tensor core cuts off the terms far below a sum's largest. Among a million weight gradients from tokens of very
# different sizes, some would lose more than `Target.accumulation`.
mild_inputs = functools.partial(linear_inputs, spread=1)


def moe_inputs(target, tokens=90, hidden=136, width=72, experts=4, k=2, dtype=BF16, bias=True):
    """Return the inputs of `moe`, and a dy."""
    weights, ids = torch.randn(tokens, experts).softmax(-1).topk(k)
    inputs = {
        "x": target.randn(tokens, hidden, dtype=dtype),
        "expert_ids": ids.to(target.device),
        "expert_weights": weights.to(target.device),
        "gate_up": target.randn(experts, 2 * width, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5),
        "down": target.randn(experts, hidden, width, dtype=dtype, scale=max(width, 1) ** -0.5),
    }
    if bias:
        inputs["gate_up_bias"] = target.randn(experts, 2 * width, dtype=dtype, scale=0.3)
        inputs["down_bias"] = target.randn(experts, hidden, dtype=dtype, scale=0.3)
    return inputs, target.randn(tokens, hidden, dtype=dtype)


def mlp_inputs(target, sizes, rows, **options):
    """Return the inputs of `grouped_mlp`, and a dy."""
    inputs, dy = moe_inputs(target, rows, experts=len(sizes), k=1, **options)
    del inputs["expert_ids"], inputs["expert_weights"]
    return inputs | {"group_sizes": target.ints(sizes), "row_weights": target.randn(rows, dtype=FP32)}, dy


class Model(torch.nn.Module):
    def __init__(self, device, dtype=BF16, recipe="fp8_block"):
        super().__init__()
        options = {"bias": True, "device": device, "dtype": dtype, "recipe": recipe}
        self.linear = ot.Linear(136, 72, **options)
        self.moe = ot.MoE(4, 72, 40, 2, **options)
        self.grouped = ot.GroupedLinear(3, 72, 136, **options)

    def forward(self, x, group_sizes):
        return self.grouped(self.moe(self.linear(x)), group_sizes)

    def inputs(self, tokens):
        weight = self.linear.weight
        return torch.randn(tokens, 136).to(weight), torch.tensor([tokens // 3, 0, tokens // 2]).to(weight.device)


def model_step(model, x, group_sizes, call=None):
    """Return y and every gradient, from `call` if given, such as the model compiled."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x, group_sizes)
    y.backward(x.detach().to(y.dtype))
    return {"y": y.detach(), "x": x.grad, **{name: p.grad for name, p in model.named_parameters()}}
