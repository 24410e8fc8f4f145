"""JAX does the work that PyTorch does and no more: the same launches, and nothing of XLA's between them."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
import torch

import octavo.jax as oj
import octavo.torch as ot
from octavo import Recipe
from octavo.cli.bench.suites import SUITES
from tests.jax.support import BF16, FP32

_FREE = {"parameter", "get-tuple-element", "bitcast", "tuple"}


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def quantized(shape, format, axis, sizes=None):
    return jax.eval_shape(lambda x, sizes: oj.quantize(x, format, axis, sizes), shaped(*shape), sizes)


def step(layer, *inputs):
    """Return forward and backward as one function, and its arguments."""

    def run(dy, *inputs):
        y, pull = jax.vjp(layer, *inputs)
        return y, [each for each in pull(dy) if each.dtype != jax.dtypes.float0]

    return run, jax.eval_shape(layer, *inputs), *inputs


def experts(tokens, hidden, width, count, top_k, master=BF16):
    routing = shaped(tokens, top_k, dtype=jnp.int32), shaped(tokens, top_k, dtype=FP32)
    kernels = shaped(count, hidden, 2 * width, dtype=master), shaped(count, width, hidden, dtype=master)
    return shaped(tokens, hidden), *routing, *kernels


X, KERNELS, SIZES = shaped(1040, 384), shaped(3, 384, 256), shaped(3, dtype=jnp.int32)
# Each program, and its calls of the kernels.
PROGRAMS = {
    "operands made inside": (
        lambda: (
            lambda x, w, sizes: oj.grouped_gemm(oj.quantize(x), oj.quantize(w, "fp8_tile", 1), sizes),
            X,
            KERNELS,
            SIZES,
        ),
        3,
    ),
    "ready tiles": (
        lambda: (
            lambda x, *others: oj.grouped_gemm(oj.quantize(x), *others),
            X,
            quantized(KERNELS.shape, "fp8_tile", 1),
            SIZES,
        ),
        2,
    ),
    "ready columns": (
        lambda: (
            lambda dy, x, sizes: oj.grouped_gemm(dy.mT, x, sizes),
            *(quantized(X.shape, format, 0, SIZES) for format in ("fp8_block", "fp8_tile")),
            SIZES,
        ),
        1,
    ),
    "grouped_gemm": (lambda: step(oj.grouped_gemm, X, KERNELS, SIZES), 3),
    "dense": (lambda: step(oj.dense, shaped(2, 520, 384), shaped(384, 256, dtype=FP32)), 2),
    "grouped_dense": (lambda: step(oj.grouped_dense, X, KERNELS, SIZES), 2),
    "fp8_row": (lambda: step(functools.partial(oj.grouped_dense, recipe="fp8_row"), X, KERNELS, SIZES), 2),
    "mxfp8": (lambda: step(functools.partial(oj.grouped_dense, recipe="mxfp8"), X, KERNELS, SIZES), 9),
    "moe": (lambda: step(oj.moe, *experts(256, 384, 128, 2, 2)), 2),
    "moe in fp32": (lambda: step(oj.moe, *experts(256, 384, 128, 2, 2, FP32)), 2),
}


def _operations(function, *arguments):
    """Return the compiled program's operations that take any time."""
    text = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments).compile().as_text()
    found = re.findall(r" = (?:\(.*?\)|\S+) ([\w-]+)\(", text[text.index("\nENTRY ") :])
    return [name for name in found if name not in _FREE]


@pytest.mark.parametrize("name", PROGRAMS)
def test_xla_adds_nothing_to_the_kernels(hopper_target, name):
    make, calls = PROGRAMS[name]
    assert _operations(*make()) == ["custom-call"] * calls


def test_xla_transposes_only_the_scales_of_lines_that_come_from_outside(hopper_target):
    operands = quantized(X.shape, "fp8_block", 1), quantized(KERNELS.shape, "fp8_tile", 1)
    assert len(_operations(oj.grouped_gemm, *operands, SIZES)) == 2


def _lowering(function, *arguments):
    return lambda: jax.jit(lambda *arguments: function(*arguments)).lower(*arguments)


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("task", ["forward", "wgrad"])
@pytest.mark.parametrize("workload", SUITES["grouped"].workloads, ids=lambda workload: workload.name)
def test_a_grouped_gemm_has_pytorchs_launches_and_layouts(recorder, workload, task):
    count, rows, n, k = workload.sizes
    tokens, sizes, known = count * rows + 24, shaped(count, dtype=jnp.int32), torch.full((count,), rows)
    if task == "forward":
        ours = quantized((tokens, k), "fp8_block", 1), quantized((count, k, n), "fp8_tile", 1)
        theirs = ot.quantize(_empty(tokens, k)), ot.quantize(_empty(count, n, k), "fp8_tile").mT
    else:
        ours = quantized((tokens, n), "fp8_block", 0, sizes).mT, quantized((tokens, k), "fp8_tile", 0, sizes)
        theirs = (
            ot.quantize(_empty(tokens, n), "fp8_block", 0, known).mT,
            ot.quantize(_empty(tokens, k), "fp8_tile", 0, known),
        )
    launches, operands = recorder.of(_lowering(oj.grouped_gemm, *ours, sizes))
    assert len(launches) == len(operands) == 2
    assert (launches, operands) == recorder.of(lambda: ot.grouped_gemm(*theirs, known))


def test_a_step_of_the_experts_has_pytorchs_launches(recorder):
    tokens, hidden, width, count, top_k = sizes = SUITES["moe"].workloads[0].sizes
    shapes = (tokens, hidden), (tokens, top_k), (count, 2 * width, hidden), (count, hidden, width)
    x, *others = leaves = [_empty(*shape).requires_grad_() for shape in shapes]
    ids = torch.zeros(tokens, top_k, dtype=torch.int32)
    theirs, _ = recorder.of(lambda: torch.autograd.grad(ot.moe(x, ids, *others), leaves, x.detach()))
    ours, _ = recorder.of(_lowering(*step(oj.moe, *experts(*sizes))))
    # A kernel is a weight's transpose. So its gradient is stored transposed, and its two passes change places.
    assert sorted((type.replace("TRANSPOSED", "OVERWRITE"), ctas) for type, ctas in ours) == sorted(theirs)


@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_delayed"])
def test_experts_without_a_kernel_for_their_activation_run_each_projection_as_one_program(recorder, recipe):
    state = (oj.DelayedState.create(recipe, 2),) * 2 if recipe == "fp8_delayed" else None
    layer = functools.partial(oj.moe, activation="reglu", recipe=recipe, state=state)
    text = _lowering(*step(layer, *experts(256, 384, 128, 2, 2)))().as_text()
    assert text.count("octavo_launch") == 4


def _kernels(recorder, function, *arguments):
    return {type for type, _ in recorder.of(_lowering(function, *arguments))[0]}


@pytest.mark.slow
def test_token_counts_share_a_few_kernels(recorder):
    counts = 1, 7, 129, 700, 1500, 3001, 5743, 8192
    found = [_kernels(recorder, *step(oj.dense, shaped(count, 1024), shaped(1024, 1024))) for count in counts]
    # Only its tile may follow the count, and each of the three GEMMs has three.
    assert len(set.union(*found)) <= len(found[0]) + 3 * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm", "fp8_block", "fp8_row"])
def test_fast_accumulation_reaches_every_gemm_with_whole_axis_scales(recorder, name):
    def programs(fast):
        if name == "gemm":
            operands = quantized(X.shape, "fp8_row", 1), quantized(KERNELS.shape, "fp8_row", 1)
            return [(functools.partial(oj.grouped_gemm, fast_accumulation=fast), *operands, SIZES)]
        recipe = Recipe.named(name).replace(fast_accumulation=fast)
        layers = (oj.grouped_dense, X, KERNELS, SIZES), (oj.moe, *experts(256, 384, 128, 2, 2))
        return [step(functools.partial(layer, recipe=recipe), *inputs) for layer, *inputs in layers]

    for pair in zip(programs(False), programs(True), strict=True):
        usual, fast = ({type for type in _kernels(recorder, *each) if "Gemm<" in type} for each in pair)
        assert usual and (usual == fast if name == "fp8_block" else usual.isdisjoint(fast))
