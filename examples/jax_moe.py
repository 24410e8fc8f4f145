"""Train a small mixture of experts with Flax NNX and Optax, on one device or on a mesh.

    python examples/jax_moe.py
    JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu python examples/jax_moe.py --data 2 --experts 2

The model learns to add two numbers modulo 16.
"""

import argparse
import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from octavo.jax import nn
from octavo.recipes import RECIPES

NUMBERS, HIDDEN, EXPERTS, BATCH = 16, 128, 4, 256


class Model(nnx.Module):
    def __init__(self, recipe: str, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(2 * NUMBERS, HIDDEN, rngs=rngs)
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.moe = nn.MoE(EXPERTS, HIDDEN, 128, top_k=2, recipe=recipe, dtype=jnp.bfloat16, rngs=rngs)
        self.head = nn.Linear(HIDDEN, NUMBERS, recipe=recipe, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, pairs: Array) -> tuple[Array, nn.Routing]:
        x = self.embed(jax.nn.one_hot(pairs, NUMBERS).reshape(len(pairs), -1))
        y, routing = self.moe(self.norm(x), return_routing=True)
        return self.head(x + y).astype(jnp.float32), routing


def loss(model: Model, pairs: Array) -> Array:
    logits, routing = model(pairs)
    error = optax.softmax_cross_entropy(logits, jax.nn.one_hot(pairs.sum(1) % NUMBERS, NUMBERS)).mean()
    # Smallest when the experts get equal shares of the tokens.
    shares = jax.nn.one_hot(routing.expert_ids, EXPERTS).mean((0, 1))
    return error + 0.01 * EXPERTS * (shares * jax.nn.softmax(routing.logits).mean(0)).sum()


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, pairs: Array) -> Array:
    value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nn.TRAINED))(model, pairs)
    optimizer.update(model, grads)
    nn.update_scaling(model, grads)
    return value


def train(recipe: str, steps: int, mesh: jax.sharding.Mesh | None) -> list[float]:
    """Return each step's loss. On a mesh, tokens are split over "data" and experts over "experts"."""
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        model, random, losses = Model(recipe, nnx.Rngs(0)), np.random.default_rng(0), []
        if mesh:
            for kernel in (model.moe.experts.gate_up, model.moe.experts.down):
                kernel.set_value(jax.device_put(kernel[...], jax.P("experts")))
        optimizer = nnx.Optimizer(model, optax.adamw(5e-3), wrt=nnx.Param)
        for index in range(steps):
            pairs = jax.device_put(random.integers(NUMBERS, size=(BATCH, 2)), jax.P("data") if mesh else None)
            losses.append(float(step(model, optimizer, pairs)))
            if index % 10 == 0 or index == steps - 1:
                print(f"step {index:4}  loss {losses[-1]:.3f}")
        return losses


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=list(RECIPES), default="fp8_block")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--data", type=int, choices=[1, 2, 4, 8], default=1, help="devices that split the tokens")
    parser.add_argument("--experts", type=int, choices=[1, 2, 4], default=1, help="devices that split the experts")
    options = parser.parse_args(arguments)
    if (devices := options.data * options.experts) > jax.device_count():
        parser.error(f"--data times --experts must be at most the {jax.device_count()} devices, got {devices}")
    mesh = jax.make_mesh((options.data, options.experts), ("data", "experts")) if devices > 1 else None
    return train(options.recipe, options.steps, mesh)


if __name__ == "__main__":
    main()
