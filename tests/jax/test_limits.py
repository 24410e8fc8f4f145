"""Each limit can be reached, and one more is refused when the call is traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo.jax import bridge
from octavo.limits import MAX_DIMENSION, MAX_GROUPS, MAX_TOP_K
from tests.jax.support import to_torch, uneven
from tests.support import assert_same

PLAIN = ((1,), (0,))


def floats(*shape):
    return jnp.zeros(shape, jnp.bfloat16)


def ints(*shape):
    return jnp.zeros(shape, jnp.int32)


def moe(tokens=4, top_k=1, experts=2, width=8):
    slots = tokens, top_k
    return oj.moe(
        floats(tokens, 8), ints(*slots), floats(*slots), floats(experts, 8, 2, width), floats(experts, width, 8)
    )


HALF = MAX_DIMENSION // 2
CALLS = {
    "groups of quantize": (MAX_GROUPS, lambda n: oj.quantize(floats(4, 8), axis=0, group_sizes=ints(n))),
    "groups of a sum": (MAX_GROUPS, lambda n: oj.grouped_gemm(floats(8, 4), floats(4, 8), ints(n))),
    "held matrices": (MAX_GROUPS, lambda n: oj.grouped_gemm(floats(4, 8), floats(n, 8, 8), ints(2), group_offset=0)),
    "held kernels": (MAX_GROUPS, lambda n: oj.grouped_dense(floats(4, 8), floats(n, 8, 8), ints(2), group_offset=0)),
    "states": (MAX_GROUPS, lambda n: oj.DelayedState.create(num_groups=n)),
    "experts": (MAX_GROUPS, lambda n: moe(experts=n)),
    "top-k": (MAX_TOP_K, lambda n: moe(top_k=n)),
    "slots": (HALF, lambda n: moe(n, 2)),
    "both halves": (HALF // 128, lambda n: moe(width=128 * n)),
    "offset": (MAX_DIMENSION, lambda n: oj.grouped_dense(floats(4, 8), floats(2, 8, 8), ints(2), group_offset=n)),
    "length": (MAX_DIMENSION, lambda n: oj.quantize(floats(n))),
    "lines": (HALF, lambda n: oj.quantize(floats(2, n, 8))),
    "rows of a GEMM": (HALF, lambda n: oj.gemm(floats(n, 8, 2), floats(8, 8), PLAIN)),
    "tokens": (HALF, lambda n: oj.dense(floats(2, n, 8), floats(8, 8))),
    "columns": (
        HALF,
        lambda n: oj.layernorm_mlp(floats(4, 8), floats(8), None, (floats(8, 2, n), floats(n, 8)), activation="swiglu"),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_past_a_limit_is_refused(name):
    limit, call = CALLS[name]
    jax.eval_shape(lambda: call(limit))
    with pytest.raises(ValueError, match=r"must be (at most|from 0 to) \d+, got \d+"):
        jax.eval_shape(lambda: call(limit + 1))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "inner"), [(300_000, 7168), (65_536 * 128 + 3, 32)], ids=["elements", "row tiles"])
def test_the_last_of_very_many_rows_are_those_processed_alone(rows, inner):
    if bridge.refusal(["cuda"]):
        pytest.skip(bridge.refusal(["cuda"]))
    last, kernel = uneven(200, inner), uneven(2, inner, 16)

    def run(last, rows):
        x = jnp.pad(last, ((rows - len(last), 0), (0, 0)), constant_values=1)
        return oj.grouped_dense(x, kernel, np.int32([rows - len(last), len(last)]))[-len(last) :]

    assert_same(*to_torch([jax.jit(run, static_argnums=1)(last, each) for each in (rows, len(last))]))
