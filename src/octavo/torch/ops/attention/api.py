"""The public attention function: its checks, and the choice among kernels."""

import functools
import math
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from octavo.formats import Format
from octavo.plan.attention import Window, positive, reach
from octavo.recipes import Recipe
from octavo.torch import _private, autograd, backends, checks
from octavo.torch.ops import arguments
from octavo.torch.ops.attention import flash, flex, hopper, reference, reference8, sdpa, sequences
from octavo.torch.ops.attention.cache import KVCache
from octavo.torch.ops.attention.problem import Packing, Problem
from octavo.torch.ops.linear.options import AnyRecipe, resolve
from octavo.torch.ops.quantize import emitted
from octavo.torch.quantized import restack

_SHAPES = {"bshd": "[B, S, heads, D]", "sbhd": "[S, B, heads, D]", "thd": "[T, heads, D]"}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi: Tensor | bool = False,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    layout: str = "bshd",
    lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    kv_cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    cache: KVCache | None = None,
    recipe: AnyRecipe = None,
    quantize: str | Format | None = None,
) -> Any:
    """Return softmax(scale * q @ k.T + bias) @ v for each head. A query that sees no key gets zeros.

    A sequence's last query stands at its last key, which places `causal`, `window` and `alibi`.

    Args:
        q, k, v: [B, S, heads, D]. k and v may have another length and fewer heads than q, and v its own D.
        causal: hides the keys after a query.
        window: how many keys a query sees to its (left, right). None or -1 is no limit.
        scale: D ** -0.5 by default.
        softcap: turns each scaled product s into softcap * tanh(s / softcap), before any bias.
        mask, bias: broadcast to [B, heads, Sq, Sk]. True hides a key.
        alibi: subtracts each head's slope times a key's distance. True for the usual slopes, or your own [heads].
        sinks: [heads], the logit of one more key, whose value is zero.
        dropout: the share of weights to drop.
        layout: "bshd", "sbhd" or packed "thd", for the inputs and the result.
        lengths, kv_lengths: [B], the tokens before each sequence's padding. The first stands for both if alone.
        cu_seqlens, kv_cu_seqlens: [N + 1], the bounds of packed sequences. The first stands for both if alone.
        max_seqlen: at least the longest packed sequence, of queries or keys. It saves time on a GPU.
        cache: takes k and v, and gives the queries all that it then holds.
        recipe: with `attention=True`, has the products taken in 8 bits where that is defined, and with no cache.
        quantize: a format. The result is then a pair: y, and `quantize(y.flatten(-2), format)` for the next GEMM.
    """
    sequences.check_layout(layout)
    format = None if quantize is None else Format.named(quantize)
    q, k, v = checked_operands(q, k, v, layout)
    if layout == "thd":
        _unused(layout, lengths=lengths, kv_lengths=kv_lengths, cache=cache)
        packing = _packing(q, k, cu_seqlens, kv_cu_seqlens, max_seqlen)
        sound = packing.sound
    else:
        _unused(layout, cu_seqlens=cu_seqlens, kv_cu_seqlens=kv_cu_seqlens, max_seqlen=max_seqlen)
        packing, (lengths, kv_lengths, sound) = None, _lengths(q, k, lengths, kv_lengths)
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1] if cache is None else cache.max_length
    checks.optional("sinks", sinks, scores[1:2], q.device)
    check_dropout("dropout", dropout)
    problem = Problem(
        # The kernels mask a score before they scale it, which only a positive scale leaves at minus infinity.
        1 / math.sqrt(max(q.shape[3], 1)) if scale is None else positive("scale", scale),
        *reach(causal, window),
        float(dropout),
        lengths,
        kv_lengths,
        packing,
        _broadcast("mask", mask, (torch.bool,), scores, q.device),
        _broadcast("bias", bias, checks.FLOATS, scores, q.device),
        alibi_slopes(alibi, scores[1], q.device),
        sinks,
        0.0 if softcap is None else positive("softcap", softcap),
    )
    if cache is not None:
        added = k.shape[1] if kv_lengths is None else kv_lengths
        cache.append(k, v, kv_lengths if sound is None else torch.where(sound, added, -1))
        (k, v), problem = cache.read(), problem._replace(kv_lengths=cache.lengths)
        sound = ~cache.overflowed
    if asks_for_8_bits(recipe) and cache is None:
        problem = in_8_bits(q, k, v, problem)
    implementation = _implementation(q, k, v, problem)
    if packing is not None and implementation in (flash, hopper):
        sound = None  # Those spoil packed results themselves.
    if format is not None and implementation is hopper and sound is None and hopper.copies(v, format):
        y, copy = hopper.attention_and_copy(q, k, v, problem)
        return _laid_out(layout, y), restack(copy, functools.partial(_laid_out, layout))
    y = _laid_out(layout, sequences.spoilt(implementation.attention(q, k, v, problem), sound))
    return y if format is None else (y, emitted.finish(y.flatten(-2), [], format))


def _laid_out(layout: str, x: Tensor) -> Tensor:
    """Return [B, S, ...] in the caller's layout."""
    return x if layout == "bshd" else x.transpose(0, 1) if layout == "sbhd" else x.squeeze(0)


def asks_for_8_bits(recipe: AnyRecipe) -> bool:
    resolved = resolve(recipe)
    return isinstance(resolved, Recipe) and resolved.attention


def in_8_bits(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Problem:
    """Mark a call as quantised if it can be. The kernels are 128 wide, so on a GPU half of that would only lose."""
    return problem._replace(quantized=reference8.takes(q, k, v, problem) and (q.shape[3] > 64 or not q.is_cuda))


def by_tiles(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1, cudnn: bool = True) -> ModuleType | None:
    """Return the implementation that serves a call, if it is one with the arguments of `hopper.attention`."""
    if hopper.chosen(q, k, v, problem, axis, cudnn):
        return hopper
    return reference8 if problem.quantized and not has_kernels(q.device) else None


def _implementation(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> ModuleType:
    if (own := by_tiles(q, k, v, problem)) is not None:
        return own
    if checks.any_empty(q, k, v) or not has_kernels(q.device):
        return reference
    transformed = _private.transformed()
    if transformed and problem.dropout:
        return reference  # Its seed is drawn as vmap's `randomness` says.
    if not transformed and q.shape[0] <= flash.MAX_SEQUENCES and sdpa.takes(q, k, problem):
        return sdpa
    if q.dtype != torch.float32 and flash.takes(q, k, v, problem):
        return flash
    if q.shape[1] < flex.BLOCK:
        return reference  # So few queries have few scores, and are not worth a compile.
    compiles = not transformed and (not q.is_cuda or backends.fused(q.device) == "triton")
    if compiles and q.dtype != torch.float32 and q.shape[0] <= flash.MAX_SEQUENCES and flex.takes(q, v, problem):
        return flex
    _warn_of_reference()
    return reference


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Whether PyTorch's fused attention serves `device`, and neither OCTAVO_BACKEND nor `sdpa_kernel` forbids it."""
    cuda = torch.backends.cuda
    if not (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
        return False
    return backends.allows_kernels() and device.type == "cuda" and _is_ampere_or_later(device)


@functools.cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@torch.compiler.assume_constant_result
def _warn_of_reference() -> None:
    warnings.warn(
        "Octavo is using its slow reference attention on a GPU: no kernel of PyTorch's takes this mix of dtype, "
        "head size, dropout, softcap, mask and bias",
        RuntimeWarning,
        stacklevel=1,  # One place, so that Python shows it once.
    )


def checked_operands(q: Tensor, k: Tensor, v: Tensor, layout: str) -> list[Tensor]:
    """Return q, k and v as [B, S, heads, D], in autocast's dtype if it is on."""
    ndim, operands = 3 if layout == "thd" else 4, []
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.ranked(name, x, _SHAPES[layout], ndim, ndim)
        operands.append(x.to(arguments.output_dtype(x)))
    shape = [*k.shape[:-1], q.shape[-1]]
    if layout != "thd":
        shape[layout.index("b")] = q.shape[layout.index("b")]
    checks.like("k", k, tuple(shape), q.device)
    checks.like("v", v, (*k.shape[:-1], v.shape[-1]), q.device)
    if not operands[0].dtype == operands[1].dtype == operands[2].dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[-2] % k.shape[-2] if k.shape[-2] else q.shape[-2]:
        raise ValueError(f"the heads of k and v must divide the {q.shape[-2]} of q, got {k.shape[-2]}")
    return operands if layout == "bshd" else [x.transpose(0, 1) if layout == "sbhd" else x[None] for x in operands]


def _unused(layout: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} does not go with layout={layout!r}")


def _for_keys(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"kv_{name} must be given too, since q has {q.shape[1]} tokens and k has {k.shape[1]}")
    return value.view_as(value)  # A compiler lets no tensor into an autograd function twice.


def _lengths(q: Tensor, k: Tensor, lengths: Tensor | None, kv_lengths: Tensor | None) -> list[Tensor | None]:
    """Return both lengths, and which sequences' are sound."""
    sound = None
    if lengths is not None:
        lengths, sound = sequences.lengths_of("lengths", lengths, q.shape[0], q.shape[1], q.device)
    if kv_lengths is None:
        return [lengths, None if lengths is None else _for_keys("lengths", lengths, q, k), sound]
    kv_lengths, kv_sound = sequences.lengths_of("kv_lengths", kv_lengths, k.shape[0], k.shape[1], q.device)
    return [lengths, kv_lengths, sequences.both(sound, kv_sound)]


def _packing(q: Tensor, k: Tensor, bounds: Tensor | None, kv_bounds: Tensor | None, longest: int | None) -> Packing:
    if bounds is None:
        raise ValueError("layout='thd' needs cu_seqlens")
    if longest is not None:
        checks.count("max_seqlen", longest)
    bounds, sound = sequences.bounds_of("cu_seqlens", bounds, q.shape[1], longest, q.device)
    if kv_bounds is None:
        return Packing(bounds, _for_keys("cu_seqlens", bounds, q, k), longest, sound)
    kv_bounds, kv_sound = sequences.bounds_of("kv_cu_seqlens", kv_bounds, k.shape[1], longest, q.device)
    checks.like("kv_cu_seqlens", kv_bounds, bounds.shape, q.device)
    return Packing(bounds, kv_bounds, longest, sequences.both(sound, kv_sound))


def check_dropout(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")


def _broadcast(
    name: str, x: Tensor | None, dtypes: tuple[torch.dtype, ...], scores: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if x is None:
        return None
    checks.tensor(name, x, dtypes)
    checks.like(name, x, x.shape, device)
    shape = (1,) * (4 - x.ndim) + tuple(x.shape)
    if x.ndim > 4 or any(size != 1 and size != full for size, full in zip(shape, scores, strict=True)):
        raise ValueError(f"{name} must broadcast to [B, heads, Sq, Sk] = {list(scores)}, got {list(x.shape)}")
    return x.view(shape)


def alibi_slopes(alibi: Tensor | bool, heads: int, device: torch.device) -> Tensor | None:
    """Return the fp32 slopes [heads] that `alibi` stands for."""
    if alibi is False:
        return None
    if alibi is not True:
        checks.optional("alibi", alibi, (heads,), device)
        if alibi is not None and torch.is_grad_enabled() and autograd.tracked(alibi):
            raise ValueError("alibi gets no gradient, but needs one; detach it, or pass a bias")
        return None if alibi is None else alibi.float()
    # A geometric series for the largest power of two of the heads, and for the rest the terms halfway between.
    whole = 1
    while 2 * whole <= heads:
        whole *= 2
    index = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(index < whole, index + 1, index - whole + 0.5) * (-8 / whole))
