"""Each workload's data, its contenders under `jit`, and what they must return."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import octavo.jax as oj
from octavo.jax.ops.gemm import reference

# A dispatch takes longer than a small GEMM, and a model pays for it once, so it holds up to this many FLOPs or calls.
_DISPATCH_FLOPS, _DISPATCH_CALLS = 1e12, 16
# XLA's ragged_dot copies an operand for each group, and spends a long time on the way to running out of memory.
_MOST_COPIED_BYTES = 20 << 30
_GEMM_LIMITS, _LAYER_LIMITS = (0.01, 0.02), (0.12, 0.5)

untuned = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
"""`jit` for what is not timed, where XLA's tuning would take longer than the benchmark."""


class Contender(NamedTuple):
    """`run` enqueues the case's `calls` and returns one's results, which `wait` waits for and `arrays` converts."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    arrays: Callable[[Any], list[Array]] = jax.tree.leaves


class Case(NamedTuple):
    """Contenders are built on demand, so that one's failure spares the others."""

    contenders: dict[str, Callable[[], Contender]]
    inputs: tuple[Array, ...]  # for PyTorch
    want: list[Array]
    limits: tuple[float, float]  # on the relative error of a result, and of its worst row
    flops: int
    calls: int


def _calls(flops: int) -> int:
    return max(1, min(_DISPATCH_CALLS, int(_DISPATCH_FLOPS // flops)))


def _jitted(calls: int, function: Callable[..., Any], *arguments: Any) -> Callable[[], Contender]:
    def make() -> Contender:
        # Each call has arguments of its own, so XLA cannot merge them.
        leaves, tree = jax.tree.flatten([arguments] * calls)
        program = jax.jit(lambda *leaves: [function(*each) for each in jax.tree.unflatten(tree, leaves)])
        return Contender(lambda: program(*leaves)[-1])

    return make


@functools.partial(untuned, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], scale: float = 1.0) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(jnp.bfloat16)


@functools.partial(untuned, static_argnums=(1, 2))
def _operand(x: Array, format: str, axis: int, sizes: Array | None = None) -> tuple[oj.Quantized, Array]:
    """Return x quantised, and the same values in BF16, so that every contender owes one product."""
    q = oj.quantize(x, format, axis, sizes)
    return q, q.dequantize()


@untuned
def _exact(a: Array, b: Array, sizes: Array | None) -> Array:
    return reference.gemm(reference.Options(np.dtype(np.float32)), a, b, sizes, None)


def gemm(task: str, m: int, n: int, k: int) -> Case:
    (qa, a), (qb, b) = _operand(_normal(0, (m, k)), "fp8_block", 1), _operand(_normal(1, (k, n)), "fp8_tile", 0)
    flops = 2 * m * n * k
    jitted = functools.partial(_jitted, _calls(flops))
    ours = functools.partial(oj.gemm, dimension_numbers=((1,), (0,)))
    contenders = {"xla-bf16": jitted(jnp.matmul, a, b), "octavo": jitted(ours, qa, qb)}
    return Case(contenders, (a, b), [_exact(a, b, None)], _GEMM_LIMITS, flops, _calls(flops))


def grouped(task: str, groups: int, mean_rows: int, n: int, k: int) -> Case:
    rows = np.maximum(np.round(np.random.default_rng(0).uniform(0.5, 1.5, groups) * mean_rows), 1).astype(np.int32)
    # The Pallas kernel refuses any other total.
    rows[-1] += -rows.sum() % 8
    sizes, tokens = jnp.asarray(rows), int(rows.sum())
    x, flops = _normal(0, (tokens, k)), 2 * tokens * n * k
    jitted = functools.partial(_jitted, _calls(flops))
    if task == "forward":
        (qa, a), (qb, b) = _operand(x, "fp8_block", 1), _operand(_normal(1, (groups, k, n)), "fp8_tile", 1)
        want, ours = _exact(a, b, sizes), jitted(oj.grouped_gemm, qa, qb, sizes)
        numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
    else:
        (qa, a), (qb, b) = _operand(_normal(1, (tokens, n)), "fp8_block", 0, sizes), _operand(x, "fp8_tile", 0, sizes)
        want, ours = _exact(a.T, b, sizes), jitted(oj.grouped_gemm, qa.mT, qb, sizes)
        numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])

    def ragged_dot() -> Contender:
        if (copied := 2 * groups * tokens * max(n, k)) > _MOST_COPIED_BYTES:
            raise MemoryError(f"not run, since a copy of the rows for each group would take {copied / 2**30:.0f} GiB")
        return jitted(functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers), a, b, sizes)()

    contenders = {"ragged-dot": ragged_dot, "octavo": ours}
    if task == "forward" and jax.default_backend() == "gpu":
        contenders["pallas-bf16"] = jitted(_pallas, a, b, sizes)
    return Case(contenders, (a, b, sizes), [want], _GEMM_LIMITS, flops, _calls(flops))


def _pallas(x: Array, kernels: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    tile = {"block_m": 128, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4}
    band = next(width for width in (8, 4, 2, 1) if width == 1 or kernels.shape[2] % (128 * width) == 0)
    return ragged_dot(x, kernels, group_sizes=sizes, grid_block_n=band, **tile)  # type: ignore[arg-type]


def moe(task: str, tokens: int, hidden: int, width: int, experts: int, k: int) -> Case:
    random = np.random.default_rng(0)
    odds = np.exp(random.normal(size=(tokens, experts)) + 0.25 * random.normal(size=experts))
    ids = np.argsort(-odds)[:, :k]
    weights = np.take_along_axis(odds / odds.sum(1, keepdims=True), ids, 1)
    inputs = (
        _normal(0, (tokens, hidden)),
        jnp.asarray(ids.astype(np.int32)),
        jnp.asarray(weights.astype(np.float32)),
        _normal(1, (experts, hidden, 2 * width), hidden**-0.5),
        _normal(2, (experts, width, hidden), width**-0.5),
        _normal(3, (tokens, hidden)),
    )

    def step(recipe: str | None, x: Array, ids: Array, weights: Array, gate_up: Array, down: Array, dy: Array) -> Any:
        y, pull = jax.vjp(lambda x, *others: oj.moe(x, ids, *others, recipe=recipe), x, weights, gate_up, down)
        return y, *pull(dy)

    plain = _jitted(1, functools.partial(step, None), *inputs)()
    contenders = {"octavo-none": lambda: plain, "octavo": _jitted(1, functools.partial(step, "fp8_block"), *inputs)}
    return Case(contenders, inputs, list(plain.run()), _LAYER_LIMITS, 18 * tokens * k * hidden * width, 1)
