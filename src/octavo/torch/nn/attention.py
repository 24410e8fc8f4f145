"""The attention module."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from octavo.formats import Format
from octavo.plan.attention import Window, reach
from octavo.torch import _private, checks
from octavo.torch.nn import fusing
from octavo.torch.nn.composite import Composite
from octavo.torch.nn.linear import Linear
from octavo.torch.ops import arguments
from octavo.torch.ops.attention.api import attention, check_dropout
from octavo.torch.ops.attention.cache import KVCache, PagedKVCache
from octavo.torch.ops.attention.sequences import check_layout
from octavo.torch.ops.blocks import api as blocks
from octavo.torch.ops.blocks.api import Norm
from octavo.torch.ops.blocks.layers import attention_backend
from octavo.torch.ops.linear.options import AnyRecipe
from octavo.torch.ops.norm.api import check_eps, rms_norm
from octavo.torch.ops.qk_norm.api import split_normed
from octavo.torch.ops.rope.api import rope_qkv


class Attention(Composite):
    """Projections around `attention`: `qkv` and `out`, or if `cross`, `q`, `kv` and `out`.

    Args:
        num_kv_heads, head_dim: by default `num_heads` and `hidden_size / num_heads`.
        bias: that of the projections.
        cross: takes keys and values from a context, which is `context_size` wide, or else `hidden_size`.
        causal: by default true, unless `cross`.
        qk_norm: gives each head of q and k an RMSNorm, with the weights `q_norm_weight` and `k_norm_weight` [D].
        sinks: learns a logit for each head, `sinks`.
        interleaved: RoPE's pairing of channels.
        layout: "bshd" for inputs [B, S, H], or "sbhd" for [S, B, H].
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
        cross: bool = False,
        context_size: int | None = None,
        causal: bool | None = None,
        window: Window | None = None,
        scale: float | None = None,
        alibi: bool = False,
        sinks: bool = False,
        qk_norm: bool = False,
        eps: float = 1e-5,
        interleaved: bool = False,
        dropout: float = 0.0,
        layout: str = "bshd",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        recipe: AnyRecipe = "fp8_block",
    ) -> None:
        super().__init__()
        num_kv_heads, head_dim = _heads(hidden_size, num_heads, num_kv_heads, head_dim)
        causal = not cross if causal is None else causal
        reach(causal, window)
        check_eps(eps)
        check_dropout("dropout", dropout)
        check_layout(layout, ("bshd", "sbhd"))
        if context_size is not None and not cross:
            raise ValueError("context_size needs cross=True")
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.cross, self.causal, self.window, self.scale, self.alibi = cross, causal, window, scale, alibi
        self.eps, self.interleaved, self.dropout, self.layout = eps, interleaved, dropout, layout

        def project(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, bias, device, dtype, recipe=recipe)

        def vector(size: int, wanted: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype)) if wanted else None

        if cross:
            self.q = project(hidden_size, num_heads * head_dim)
            self.kv = project(hidden_size if context_size is None else context_size, 2 * num_kv_heads * head_dim)
        else:
            self.qkv = project(hidden_size, (num_heads + 2 * num_kv_heads) * head_dim)
        self.out = project(num_heads * head_dim, hidden_size)
        self.q_norm_weight, self.k_norm_weight = vector(head_dim, qk_norm), vector(head_dim, qk_norm)
        self.sinks = vector(num_heads, sinks)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.q_norm_weight, 1), (self.k_norm_weight, 1), (self.sinks, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        angles: Tensor | None = None,
        positions: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: KVCache | None = None,
        **options: Any,
    ) -> Tensor:
        """[B, S, H] -> [B, S, H], or with `cu_seqlens`, packed [T, H] -> [T, H].

        `angles` and `positions` are those of `rope`; with a cache, positions go on from its lengths. `options` are
        those of `attention` that vary with the batch: mask, bias, lengths, kv_lengths, kv_cu_seqlens and max_seqlen.
        """
        self._check(x, context, angles, positions, cu_seqlens, cache)
        rows = options.pop("_rows", None)
        attend = functools.partial(self._attend, cu_seqlens=cu_seqlens, cache=cache, options=options)
        if context is not None:
            return self.out(self._swapped(attend(*self._project_apart(x, context))))
        return self._self_attend(x, rows, angles, _places(positions, cu_seqlens, cache), attend)

    def _format(self) -> Format | None:
        """Return the format in which a norm before this module should emit x too, for the option `_rows`, if any."""
        return None

    def _self_attend(self, x: Tensor, rows: Any, angles: Any, places: dict[str, Any], attend: Any) -> Tensor:
        return self.out(self._swapped(attend(*self._project(x, angles, **places))))

    def _add_fused(
        self,
        x: Tensor,
        norm: Norm,
        *,
        angles: Tensor | None = None,
        positions: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: KVCache | None = None,
        **options: Any,
    ) -> Tensor | None:
        """Return x + self(norm(x)) by way of `ops.blocks`, or None if that has no plan for it."""
        self._check(x, None, angles, positions, cu_seqlens, cache)
        layers, rows = fusing.projections(self.qkv, self.out), x if x.ndim == 3 else x[None]
        if layers is None or (rotary := self._rotary(angles)) is None or self.layout != "bshd":
            return None
        heads, norms = (self.num_heads, self.num_kv_heads, self.head_dim), self._head_norms()
        if attention_backend(rows, layers[:1], heads, rotary, norms is not None) is None:
            return None
        turn = (
            None if angles is None else fusing.rotation(x.shape[:-1], angles, **_places(positions, cu_seqlens, cache))
        )
        made = blocks.attention_input(
            rows, norm, layers[:1], heads[2], kv_heads=heads[1], head_norms=norms, rotation=turn, recipe=self.qkv.recipe
        )
        q, k, v, stream = made if x.ndim == 3 else [each.squeeze(0) for each in made]
        y = self._attend(q, k, v, cu_seqlens, cache, options)
        return blocks.attention_output(y, layers[1], stream, recipe=self.out.recipe)

    def _rotary(self, angles: object) -> int | None:
        """Return how many of a head's channels turn, or None if no plan has this RoPE."""
        rotary = 2 * angles.shape[1] if isinstance(angles, Tensor) and angles.ndim == 2 else 0
        return None if self.interleaved or not (angles is None or 0 < rotary <= self.head_dim) else rotary

    def _head_norms(self) -> tuple[Norm, Norm] | None:
        q, k = self.q_norm_weight, self.k_norm_weight
        return None if q is None or k is None else (Norm(q, self.eps), Norm(k, self.eps))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Any, cache: Any, options: dict[str, Any]) -> Tensor:
        y = attention(
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            scale=self.scale,
            alibi=self.alibi,
            sinks=self.sinks,
            dropout=self.dropout if self.training else 0.0,
            layout="bshd" if cu_seqlens is None else "thd",
            cu_seqlens=cu_seqlens,
            cache=cache,
            recipe=getattr(self.out, "recipe", None),
            **options,
        )
        return y.flatten(-2)

    def new_cache(
        self, batch_size: int, max_length: int, *, dtype: torch.dtype | None = None, **paging: int
    ) -> KVCache:
        """Return an empty cache, paged if given `num_pages`. Its dtype is by default autocast's, else the weights'."""
        weight: Any = self.out.weight
        kind: Any = PagedKVCache if paging else KVCache
        sizes = batch_size, max_length, self.num_kv_heads, self.head_dim
        # accelerate keeps an offloaded weight on the meta device, and notes where its layer runs.
        runs_on = getattr(getattr(self.out, "_hf_hook", None), "execution_device", None)
        device = torch.device(runs_on) if weight.is_meta and runs_on is not None else weight.device
        return kind(*sizes, device=device, dtype=dtype or arguments.output_dtype(weight), **paging)

    def _check(
        self, x: Tensor, context: Tensor | None, angles: object, positions: object, cu_seqlens: object, cache: object
    ) -> None:
        if self.cross != (context is not None):
            raise ValueError("cross-attention needs a context" if self.cross else "a context needs cross=True")
        if self.cross and (angles is not None or cache is not None):
            raise ValueError("cross-attention takes neither angles nor a cache")
        if positions is not None and angles is None:
            raise ValueError("positions need angles")
        narrow = isinstance(angles, Tensor) and angles.dtype in (torch.bfloat16, torch.float16)
        if narrow and getattr(self, _private.FSDP_MARK, False):
            raise TypeError(
                "under FSDP, angles must be fp32, since 16 bits lose the position; "
                "give its MixedPrecisionPolicy cast_forward_inputs=False"
            )
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")
        padded = "[B, S, H]" if self.layout == "bshd" else "[S, B, H]"
        shape, ndim = (f"{padded} without cu_seqlens", 3) if cu_seqlens is None else ("[T, H] with cu_seqlens", 2)
        for name, value in (("x", x), ("context", x if context is None else context)):
            checks.ranked(name, value, shape, ndim, ndim)

    def _swapped(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.layout == "sbhd" and x.ndim == 3 else x

    def _project(self, x: Tensor, angles: Tensor | None, **places: Any) -> Any:
        qkv, heads = self._swapped(self.qkv(x)), [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        if self.q_norm_weight is not None and self.k_norm_weight is not None:
            qkv, weights = qkv.unflatten(-1, (sum(heads), self.head_dim)), (self.q_norm_weight, self.k_norm_weight)
            return split_normed(qkv, heads, weights, self.eps, angles, interleaved=self.interleaved, **places)
        if angles is None:
            return qkv.unflatten(-1, (sum(heads), self.head_dim)).split(heads, -2)
        return rope_qkv(qkv, angles, self.num_heads, self.num_kv_heads, interleaved=self.interleaved, **places)

    def _project_apart(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self._swapped(self.q(x)).unflatten(-1, (self.num_heads, self.head_dim))
        k, v = self._swapped(self.kv(context)).unflatten(-1, (2, self.num_kv_heads, self.head_dim)).unbind(-3)
        if self.q_norm_weight is not None and self.k_norm_weight is not None:
            q, k = rms_norm(q, self.q_norm_weight, eps=self.eps), rms_norm(k, self.k_norm_weight, eps=self.eps)
        return q, k, v

    def extra_repr(self) -> str:
        names = "num_heads", "num_kv_heads", "head_dim", "causal", "window", "dropout", "layout"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _places(positions: Tensor | None, cu_seqlens: Tensor | None, cache: KVCache | None) -> dict[str, Any]:
    """Return the keywords of `rope` that say where the tokens stand."""
    start = 0 if cache is None or positions is not None else cache.lengths
    return {"start": start, "positions": positions, "cu_seqlens": cu_seqlens if positions is None else None}


def _heads(hidden_size: int, num_heads: int, num_kv_heads: int | None, head_dim: int | None) -> tuple[int, int]:
    """Check the sizes, and return the last two with their defaults filled in."""
    checks.count("hidden_size", hidden_size, 1)
    checks.count("num_heads", num_heads, 1)
    if head_dim is None and hidden_size % num_heads:
        raise ValueError(f"without head_dim, num_heads must divide hidden_size = {hidden_size}, got {num_heads}")
    head_dim = hidden_size // num_heads if head_dim is None else head_dim
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    checks.count("head_dim", head_dim, 1)
    checks.count("num_kv_heads", num_kv_heads, 1)
    if num_heads % num_kv_heads:
        raise ValueError(f"num_kv_heads must divide num_heads = {num_heads}, got {num_kv_heads}")
    return num_kv_heads, head_dim
