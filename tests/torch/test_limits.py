"""Each stated limit is served, and one past it is refused before any work. Huge inputs are expanded from one value."""

import re
from pathlib import Path

import pytest
import torch

import octavo
import octavo.torch as ot
from octavo.limits import MAX_DIMENSION, MAX_GROUPS, MAX_TOP_K
from octavo.recipes import MAX_HISTORY


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype, device="meta").expand(shape)


def ints(*shape):
    return ones(*shape, dtype=torch.int32)


def moe(tokens=2, top_k=1, experts=2, hidden=8, width=8):
    weights = ones(experts, 2 * width, hidden), ones(experts, hidden, width)
    return ot.moe(ones(tokens, hidden), ints(tokens, top_k), ones(tokens, top_k), *weights)


def halves(count):
    """Return two sizes, each far within the limit, whose product is `count`."""
    factor = next(factor for factor in range(2, count) if count % factor == 0)
    return factor, count // factor


CALLS = {
    MAX_GROUPS: {
        "quantize": lambda n: ot.quantize(ones(2, 8), "fp8_block", 0, ints(n)),
        "amax": lambda n: ot.amax(ones(2, 8), ints(n)),
        "grouped_gemm": lambda n: ot.grouped_gemm(ones(2, 8), ones(n, 8, 8), ints(n)),
        "weight gradient": lambda n: ot.grouped_gemm(ones(8, 2), ones(2, 8), ints(n)),
        "bias_gradient": lambda n: ot.bias_gradient(ones(2, 8), ints(n)),
        "grouped_linear": lambda n: ot.grouped_linear(ones(2, 8), ones(n, 8, 8), ints(n)),
        "grouped_mlp": lambda n: ot.grouped_mlp(ones(2, 8), ints(n), ones(n, 16, 8), ones(n, 8, 8)),
        "moe": lambda n: moe(experts=n),
        "GroupedLinear": lambda n: ot.GroupedLinear(n, 8, 8, device="meta"),
        "MoE": lambda n: ot.MoE(n, 8, 8, 1, device="meta"),
        "DelayedState": lambda n: ot.DelayedState(num_groups=n, device="meta"),
    },
    MAX_TOP_K: {"moe": lambda n: moe(top_k=n), "MoE": lambda n: ot.MoE(512, 8, 8, n, device="meta")},
    MAX_HISTORY: {"Delayed": lambda n: octavo.Delayed(history=n)},
    MAX_DIMENSION: {
        "quantize": lambda n: ot.quantize(ones(1, n)),
        "quantize's rows": lambda n: ot.quantize(ones(*halves(n), 1)),
        "quantize's columns": lambda n: ot.quantize(ones(halves(n)[0], 1, halves(n)[1]), axis=1),
        "gemm's K": lambda n: ot.gemm(ones(1, n), ones(n, 1)),
        "gemm's rows": lambda n: ot.gemm(ones(*halves(n), 1), ones(1, 1)),
        "bias_gradient's rows": lambda n: ot.bias_gradient(ones(*halves(n), 1)),
        "linear's N": lambda n: ot.linear(ones(1, 8), ones(n, 8)),
        "linear's rows": lambda n: ot.linear(ones(*halves(n), 8), ones(8, 8)),
        "moe's tokens": lambda n: moe(tokens=n),
        "moe's slots": lambda n: moe(*halves(n)[::-1]),
    },
}


@pytest.mark.parametrize(
    ("limit", "call"),
    [pytest.param(limit, call, id=f"{name}-{limit}") for limit, calls in CALLS.items() for name, call in calls.items()],
)
def test_the_limit_is_taken_and_one_more_is_refused(limit, call):
    assert call(limit) is not None
    with pytest.raises(ValueError, match=str(limit)):
        call(limit + 1)


@pytest.mark.broad
def test_the_most_experts_and_choices_give_the_reference_result(kernel_target, monkeypatch):
    device = kernel_target.device
    # Few experts have rows, and the last is among them.
    ids = torch.tensor([0, 1234, MAX_GROUPS - 1], device=device)[torch.randint(3, (2, MAX_TOP_K), device=device)]
    shapes = (2, 16), (2, MAX_TOP_K), (MAX_GROUPS, 16, 16), (MAX_GROUPS, 16, 8)
    x, weights, gate_up, down = (torch.randn(shape, device=device) for shape in shapes)
    got = ot.moe(x, ids, weights, gate_up, down)
    monkeypatch.setenv("OCTAVO_BACKEND", "reference")
    expected = ot.moe(x, ids, weights, gate_up, down)
    assert (got - expected).norm() < 0.02 * expected.norm()


def test_the_manual_states_the_limits():
    table = re.search(r"## Limits\n(.*?)\n## ", (Path(__file__).parents[2] / "docs/api.md").read_text(), re.DOTALL)[1]
    assert all(f"{limit:,}" in table for limit in CALLS)
