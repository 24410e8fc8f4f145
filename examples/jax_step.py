"""Time a whole Optax step of an NNX decoder: in plain BF16, after `convert`, and with the fused calls too.

    python examples/jax_step.py llama3-8b/4
    python examples/jax_step.py qwen3-30b/12

Plain BF16 uses cuDNN's attention, and for experts the Pallas kernels that ship with JAX, which need a Hopper GPU.
"""

import argparse
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

import octavo.jax as oj
from octavo.jax import nn


class Sizes(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    width: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    head: int = 128
    batch: int = 4
    length: int = 4096
    rate: float = 1e-4


MODELS = {
    "llama3-8b/4": Sizes(8, 4096, 32, 8, 14336, 32064),
    "qwen3-30b/12": Sizes(4, 2048, 32, 4, 768, 12672, 128, 8),
    "tiny": Sizes(1, 32, 2, 1, 128, 64, head=16, batch=2, length=16, rate=1e-3),
}
VARIANTS = ("bf16", "converted", "fused")
BF16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def kernel_init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Drawn in BF16, the values would have a mean of -2% of their spread, and a wide model's gradients be erratic."""
    return jax.nn.initializers.lecun_normal()(key, shape, jnp.float32).astype(dtype)


KERNELS = BF16 | {"kernel_init": kernel_init}


def tile(columns: int, stages: int) -> dict[str, Any]:
    """Return the fastest settings of a Pallas kernel, of those tried."""
    band = 4 if stages > 4 and columns % 512 == 0 else 2
    return dict(block_m=128, block_n=128, block_k=64, max_concurrent_steps=stages, grid_block_n=band)


@jax.custom_vjp
def ragged_dot(x: Array, kernels: Array, sizes: Array) -> Array:
    """`lax.ragged_dot` would copy the rows for each expert."""
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

    return ragged_dot_mgpu.ragged_dot(x, kernels, group_sizes=sizes, **tile(kernels.shape[2], 6))


def ragged_gradients(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

    x, kernels, sizes = saved
    dx = ragged_dot_mgpu.ragged_dot(dy, kernels, group_sizes=sizes, transpose_rhs=True, **tile(x.shape[1], 6))
    return dx, transposed_ragged_dot_mgpu.transposed_ragged_dot(x, dy, group_sizes=sizes, **tile(dy.shape[1], 4)), None


@jax.custom_vjp
def gather(x: Array, sources: Array, places: Array) -> Array:
    """Return x[sources], where `places` lists where each row of x goes. Its gradient then needs no scatter."""
    return x[sources]


ragged_dot.defvjp(lambda *arguments: (ragged_dot(*arguments), arguments), ragged_gradients)
gather.defvjp(lambda x, sources, places: (x[sources], places), lambda places, dy: (dy[places].sum(1), None, None))


class PlainExperts(nn.Experts):
    def __call__(self, x: Array, expert_ids: Array, expert_weights: Array, group_offset: Any = None) -> Array:
        ids, top_k = expert_ids.ravel(), expert_ids.shape[-1]
        slots, sizes = jnp.argsort(ids), jnp.bincount(ids, length=self.down.shape[0])
        rows = jnp.argsort(slots).reshape(-1, top_k)
        tokens = gather(lax.collapse(x, 0, -1), slots // top_k, rows)
        gate, up = jnp.split(ragged_dot(tokens, lax.collapse(self.gate_up[...], 2), sizes), 2, -1)
        weights = gather(expert_weights.reshape(-1, 1), slots, rows.reshape(-1, 1))
        y = ragged_dot((jax.nn.silu(gate) * up * weights).astype(x.dtype), self.down[...], sizes)
        return gather(y, rows.ravel(), slots[:, None]).reshape(*expert_ids.shape, -1).sum(-2)


def rope(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 5e5 ** (-jnp.arange(half) / half))[None, :, None]
    # XLA would otherwise work the tables out again for each head.
    cos, sin = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, variant: str, rngs: nnx.Rngs) -> None:
        linear, hidden = functools.partial(nnx.LinearGeneral, use_bias=False, rngs=rngs, **KERNELS), sizes.hidden
        widths = hidden, hidden, *[sizes.head] * (2 if sizes.experts else 0)
        self.sizes, self.variant = sizes, variant
        self.norms = nnx.List([nnx.RMSNorm(width, rngs=rngs, **BF16) for width in widths])
        self.qkv = linear(hidden, (sizes.heads + 2 * sizes.kv_heads, sizes.head))
        self.out = linear((sizes.heads, sizes.head), hidden, axis=(-2, -1))
        if not sizes.experts:
            self.gate_up, self.down = linear(hidden, 2 * sizes.width), linear(sizes.width, hidden)
            return
        self.moe = nn.MoE(sizes.experts, hidden, sizes.width, sizes.top_k, rngs=rngs, **KERNELS)
        if variant == "bf16":
            self.moe.experts.__class__ = PlainExperts

    def __call__(self, x: Array) -> Array:
        heads, backend = self.sizes.heads, "cudnn" if jax.default_backend() == "gpu" else None
        q, k, v = jnp.split(self.qkv(self.norms[0](x)), [heads, heads + self.sizes.kv_heads], -2)
        q, k = (self.norms[2](q), self.norms[3](k)) if self.sizes.experts else (q, k)
        if self.variant == "fused":
            x = x + self.out(oj.attention(rope(q), rope(k), v, causal=True))
        else:
            x = x + self.out(jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True, implementation=backend))
        if self.sizes.experts:
            return x + self.moe(self.norms[1](x))
        if self.variant == "fused":
            kernels = self.gate_up.kernel, self.down.kernel
            return x + oj.layernorm_mlp(x, self.norms[1].scale, None, kernels, norm_type="rmsnorm", activation="swiglu")
        gate, up = jnp.split(self.gate_up(self.norms[1](x)), 2, -1)
        return x + self.down(jax.nn.silu(gate) * up)


class Decoder(nnx.Module):
    def __init__(self, sizes: Sizes, variant: str, rngs: nnx.Rngs) -> None:
        self.variant, self.embed = variant, nnx.Embed(sizes.vocabulary, sizes.hidden, rngs=rngs, **BF16)
        self.layers = nnx.List([Block(sizes, variant, rngs) for _ in range(sizes.layers)])
        self.norm = nnx.RMSNorm(sizes.hidden, rngs=rngs, **BF16)
        self.lm_head = nnx.Linear(sizes.hidden, sizes.vocabulary, use_bias=False, rngs=rngs, **KERNELS)

    def __call__(self, tokens: Array) -> Array:
        # With a jit of their own, the blocks are traced once.
        x, labels, block = self.embed(tokens[:, :-1]), tokens[:, 1:], jax.jit(Block.__call__)
        for layer in self.layers:
            x = block(layer, x)
        if self.variant == "fused":
            return oj.linear_cross_entropy(self.norm(x), self.lm_head.kernel, labels)
        logits = self.lm_head(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def optimizer(model: Decoder) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(model.layers[0].sizes.rate))


def start(sizes: Sizes, variant: str) -> tuple[Decoder, optax.OptState, Array]:
    model = Decoder(sizes, variant, nnx.Rngs(jax.random.key(0, impl="rbg")))
    model = model if variant == "bf16" else oj.convert(model)
    tokens = jax.random.randint(jax.random.key(1), (sizes.batch, sizes.length + 1), 0, sizes.vocabulary)
    return model, optimizer(model).init(model), tokens


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(model: Decoder, state: optax.OptState, tokens: Array) -> tuple[Decoder, optax.OptState, Array]:
    loss, gradients = jax.value_and_grad(lambda model: model(tokens))(model)
    updates, state = optimizer(model).update(gradients, state, model)
    return optax.apply_updates(model, updates), state, loss


def measure(sizes: Sizes, variant: str, steps: int) -> tuple[float, list[float]]:
    """Return the seconds of a step, over steps back to back after the first two, and each step's loss."""
    (model, state, tokens), losses = jax.jit(start, static_argnums=(0, 1))(sizes, variant), []
    for count in (2, steps):
        began = time.perf_counter()
        for _ in range(count):
            model, state, loss = step(model, state, tokens)
            losses.append(loss)
        jax.block_until_ready(model)
    return (time.perf_counter() - began) / steps, [*map(float, losses)]


def main(arguments: list[str] | None = None) -> list[list[float]]:
    parser = argparse.ArgumentParser(description="Time a whole Optax step, in BF16 and with Octavo.")
    parser.add_argument("model", choices=list(MODELS))
    sizes, results = MODELS[parser.parse_args(arguments).model], []
    for variant in VARIANTS:
        results.append(measure(sizes, variant, 9))
        (seconds, losses), ratio = results[-1], results[0][0] / results[-1][0]
        print(f"{variant}: {seconds * 1e3:.1f} ms, {ratio:.2f}x; losses", *map("{:.3f}".format, losses), flush=True)
    return [losses for _, losses in results]


if __name__ == "__main__":
    main()
