"""A decoder block's parts as functions of named tensors, each beside its definition in plain code."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from octavo.torch.ops.blocks import api as blocks
from octavo.torch.ops.blocks.api import Adapter, Norm, Projection, Rotation
from tests.support import BF16

EPS = 0.01


class Case(NamedTuple):
    """`ours` and `plain` take `inputs` as a dict, and return a tuple. `ours` takes a recipe too, if it has GEMMs."""

    ours: Callable
    plain: Callable
    inputs: dict

    def step(self, function=None, frozen=(), change=None, **options):
        """Return the outputs, and the gradients of the inputs that are not `frozen`, for seeded output gradients."""
        leaves = {name: (change or torch.Tensor.detach)(value).detach() for name, value in self.inputs.items()}
        trained = {name: x.requires_grad_() for name, x in leaves.items() if name not in (*frozen, "cos", "sin")}
        outputs = (function or self.ours)(leaves, **options)
        generator = torch.Generator().manual_seed(1)
        dys = [torch.randn(y.shape, generator=generator, device="cpu").bfloat16().to(y) for y in outputs]
        pairs = [(y, change(dy) if change else dy) for y, dy in zip(outputs, dys, strict=True) if y.requires_grad]
        gradients = (
            torch.autograd.grad([y for y, _ in pairs], [*trained.values()], [dy for _, dy in pairs]) if trained else ()
        )
        return {f"output {i}": y.detach() for i, y in enumerate(outputs)} | dict(zip(trained, gradients, strict=True))

    def exact(self):
        return self.step(self.plain, change=torch.Tensor.double)


def _normed(x, weight, offset):
    return F.rms_norm(x, x.shape[-1:], weight + offset, EPS)


def adapted(target, case, dtype=BF16, **ranks):
    """Give weights, by name, an adapter of each of some ranks. Its term is about as large as the weight's own."""
    inputs = dict(case.inputs)
    for name, own in ranks.items():
        for index, rank in enumerate(own):
            rows, columns = inputs[name].shape
            inputs[f"{name}_a{index}"] = target.randn(rank, columns, dtype=dtype, scale=columns**-0.5)
            inputs[f"{name}_b{index}"] = target.randn(rows, rank, dtype=dtype, scale=rank**-0.5)
    return case._replace(inputs=inputs)


def _adapters(t, name):
    indices = [index for index in range(len(t)) if f"{name}_a{index}" in t]
    pairs = [(t[f"{name}_a{index}"], t[f"{name}_b{index}"], 0.7 + index + len(name) / 10) for index in indices]
    return [Adapter(*each, t.get(f"{name}_dropout", 0.0)) for each in pairs]


def _layer(t, name):
    return Projection(t[name], t.get(f"{name}_bias"), t.get(f"{name}_copy"), None, _adapters(t, name))


def _linear(x, t, name):
    """Under dropout, `t` has a function that gives each adapter's mask, times its gain."""
    masked = t.get("masked", lambda x, *_: x)
    terms = [scale * masked(x, name, p) @ down.T @ up.T for down, up, scale, p in _adapters(t, name)]
    return sum(terms, F.linear(x, t[name], t.get(f"{name}_bias")))


def _matrices(target, dtype, biases, **shapes):
    """Each block of 128 has its own size, so that a scale from the wrong one shows."""
    made = {name: target.uneven(*shape, dtype=dtype, spread=1) * 4 * shape[1] ** -0.5 for name, shape in shapes.items()}
    return made | {f"{name}_bias": target.randn(shapes[name][0], dtype=dtype) for name in biases}


def _gamma(target, size, dtype, offset):
    return target.randn(size, dtype=dtype, scale=0.3) + (1 - offset)


def _stream(target, tokens, hidden, dtype, offset, added):
    """`added` is the dtype of what is added to the stream, if anything is."""
    inputs = {"x": target.uneven(*tokens, hidden, dtype=added or dtype), "norm": _gamma(target, hidden, dtype, offset)}
    return inputs | ({"residual": target.uneven(*tokens, hidden, dtype=dtype)} if added else {})


def _sum(t):
    return t["x"] + t["residual"] if "residual" in t else t["x"]


def _turning(target, size, dtype, offset, normed, tables):
    """The tables are no real angles, and their halves differ, so that a wrong place in them shows."""
    inputs = {name: _gamma(target, size, dtype, offset) for name in ("q_norm", "k_norm") if normed}
    return inputs | {name: target.randn(*tables, dtype=dtype, scale=0.7) for name in ("cos", "sin") if tables}


def _options(t, offset, rotary):
    norms = (Norm(t["q_norm"], EPS, bool(offset)), Norm(t["k_norm"], EPS, bool(offset))) if "q_norm" in t else None
    return {"head_norms": norms, "rotation": Rotation(t["cos"], t["sin"], rotary) if "cos" in t else None}


def _turned(x, t, name, offset, rotary):
    x = _normed(x, t[name], offset) if name in t else x
    if "cos" not in t:
        return x
    size = rotary or t["cos"].shape[-1]
    cos, sin = (torch.cat([t[table]] * (size // t[table].shape[-1]), -1).unsqueeze(-2) for table in ("cos", "sin"))
    partners = torch.cat([-x[..., size // 2 : size], x[..., : size // 2]], -1)
    return torch.cat([x[..., :size] * cos + partners * sin, x[..., size:]], -1)


def norm(target, tokens, hidden, dtype=BF16, offset=0, added=None):
    def ours(t):
        return blocks.add_norm(t["x"], t.get("residual"), Norm(t["norm"], EPS, bool(offset)), quantize=True)[:2]

    inputs = _stream(target, tokens, hidden, dtype, offset, added)
    return Case(ours, lambda t: (_normed(_sum(t), t["norm"], offset), _sum(t)), inputs)


def heads(target, tokens, counts, size, dtype=BF16, offset=0, normed=True, tables=None, rotary=None, wide=None):
    inputs = {name: target.randn(*tokens, count, size, dtype=dtype) for name, count in zip("qk", counts, strict=True)}
    return Case(
        lambda t: blocks.turn_heads(t["q"], t["k"], **_options(t, offset, rotary)),
        lambda t: tuple(_turned(t[name], t, f"{name}_norm", offset, rotary) for name in "qk"),
        inputs | _turning(target, size, wide or dtype, offset, normed, tables),
    )


def attention_input(
    target,
    tokens,
    hidden,
    counts,
    size,
    dtype=BF16,
    offset=0,
    normed=False,
    tables=None,
    rotary=None,
    biases="",
    packed=False,
):
    widths = [counts[0] * size, counts[1] * size, counts[1] * size]
    shapes = {"q": (sum(widths), hidden)} if packed else {n: (w, hidden) for n, w in zip("qkv", widths, strict=True)}

    def ours(t, recipe="fp8_block"):
        layers, first = [_layer(t, name) for name in shapes], Norm(t["norm"], EPS, bool(offset))
        options = _options(t, offset, rotary)
        return blocks.attention_input(t["x"], first, layers, size, kv_heads=counts[1], recipe=recipe, **options)

    def plain(t):
        rows = torch.cat([_linear(_normed(t["x"], t["norm"], offset), t, name) for name in shapes], -1)
        q, k, v = (part.unflatten(-1, (-1, size)) for part in rows.split(widths, -1))
        return _turned(q, t, "q_norm", offset, rotary), _turned(k, t, "k_norm", offset, rotary), v, t["x"]

    inputs = _stream(target, tokens, hidden, dtype, offset, None) | _matrices(target, dtype, biases, **shapes)
    return Case(ours, plain, inputs | _turning(target, size, dtype, offset, normed, tables))


def attention_output(target, tokens, hidden, width, dtype=BF16, added=True, biases=()):
    def ours(t, recipe="fp8_block"):
        return (blocks.attention_output(t["x"], _layer(t, "out"), t.get("residual"), recipe=recipe),)

    inputs = {"x": target.uneven(*tokens, width, dtype=dtype)} | _matrices(target, dtype, biases, out=(hidden, width))
    inputs |= {"residual": target.uneven(*tokens, hidden, dtype=dtype)} if added else {}
    return Case(ours, lambda t: (_linear(t["x"], t, "out") + t.get("residual", 0),), inputs)


def feed_forward(
    target,
    tokens,
    hidden,
    width,
    dtype=BF16,
    offset=0,
    added=None,
    activation="swiglu",
    add=True,
    biases=(),
    packed=False,
):
    shapes = {"gate": (2 * width, hidden)} if packed else {"gate": (width, hidden), "up": (width, hidden)}

    def ours(t, recipe="fp8_block"):
        layers, first = [_layer(t, name) for name in (*shapes, "down")], Norm(t["norm"], EPS, bool(offset))
        y = blocks.feed_forward(t["x"], t.get("residual"), first, layers, activation=activation, add=add, recipe=recipe)
        return (y,) if add else y

    def plain(t):
        gate, up = torch.cat([_linear(_normed(_sum(t), t["norm"], offset), t, name) for name in shapes], -1).chunk(
            2, -1
        )
        y = _linear((F.silu(gate) if activation == "swiglu" else F.gelu(gate, approximate="tanh")) * up, t, "down")
        return (_sum(t) + y,) if add else (y, _sum(t))

    weights = _matrices(target, dtype, biases, **shapes, down=(hidden, width))
    return Case(ours, plain, _stream(target, tokens, hidden, dtype, offset, added) | weights)
