"""TransformerEngine's mask types, as keywords of `octavo.torch.attention`."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.compat.transformer_engine._unsupported import one_of, refuse
from octavo.torch import _private

Mask = Tensor | Sequence[Tensor] | None
Window = tuple[int, int] | None
_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


def mask_type(name: str) -> str:
    name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    one_of("attn_mask_type", name, *_TYPES)
    return name


def visible(kind: str, mask: Mask, layout: str, bounds: Tensor | None, kv_bounds: Tensor | None) -> dict[str, Any]:
    """Return the keywords that hide padding, or what an arbitrary mask hides."""
    if layout == "thd":
        if "padding" not in kind:
            raise ValueError(f"qkv_format 'thd' needs a padding attn_mask_type, got {kind!r}")
        return {"cu_seqlens": bounds, "kv_cu_seqlens": kv_bounds}
    if "padding" in kind and bounds is not None:
        return {"lengths": bounds.diff(), "kv_lengths": (bounds if kv_bounds is None else kv_bounds).diff()}
    if "padding" not in kind and kind != "arbitrary":
        # Under a causal type, TransformerEngine's unfused attention applies such a mask, and its kernels do not.
        if kind != "no_mask" and isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4:
            return {"mask": mask} if _hides_more(mask, kind) else {}
        if mask is not None:
            warnings.warn(f"this attention_mask has no effect with attn_mask_type {kind!r}", stacklevel=1)
        return {}
    if mask is None:
        raise ValueError(f"attn_mask_type {kind!r} needs an attention_mask")
    if kind == "arbitrary":
        return {"mask": mask}
    queries, keys = (mask, mask) if isinstance(mask, Tensor) else mask
    for part in (queries, keys):
        if part.dtype != torch.bool or part.ndim != 4 or part.shape[1:3] != (1, 1):
            raise ValueError(f"a padding attention_mask must be bool [B, 1, 1, S], got {part.dtype} {list(part.shape)}")
    # Lengths are much the faster, but cannot say that padding comes before a token.
    if (queries[..., :-1] > queries[..., 1:]).any() | (keys[..., :-1] > keys[..., 1:]).any():
        return {"mask": queries.mT | keys}
    lengths = (~queries).sum((1, 2, 3))
    return {"lengths": lengths, "kv_lengths": lengths if keys is queries else (~keys).sum((1, 2, 3))}


def check_split(kind: str, mask: Mask, bounds: Tensor | None, ranks: int, rank: int) -> None:
    """Refuse a mask that context parallelism would have to apply. It has the rows of this rank's queries."""
    if "padding" in kind and bounds is not None:
        return
    needed = "padding" in kind or kind == "arbitrary"
    if not needed and kind != "no_mask" and isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4:
        needed = _hides_more(mask, kind, (ranks, rank))
    if needed:
        refuse("an attention_mask that hides more than the future, with a cp_group,", "give cu_seqlens_q instead")


# The last mask that was read, its version and type, and the answer. A model's layers all get the same one.
_last: list[tuple[weakref.ref[Tensor], tuple[Any, ...], bool]] = []


def _hides_more(mask: Tensor, kind: str, split: tuple[int, int] | None = None) -> bool:
    """Whether a mask may hide what causality does not. Megatron's seldom does, and the fastest kernels take none."""
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    key = None if mask.is_inference() else (_private.version(mask), kind, split)
    for known, known_key, answer in _last[:]:
        if known() is mask and known_key == key:
            return answer
    rows, columns = mask.shape[2:]
    past = mask.new_ones(rows, columns)
    if split is not None and rows > 1 and rows * split[0] == columns:
        places = torch.arange(columns, device=mask.device)
        chunks = places.chunk(2 * split[0])
        past = places <= torch.cat([chunks[split[1]], chunks[-1 - split[1]]])[:, None]
    elif min(rows, columns) > 1:
        past = past.tril(columns - rows if kind.endswith("bottom_right") else 0)
    answer, blind = torch.stack([(mask & past).any(), (mask | ~past).flatten(1).all(1).any()]).tolist()
    if answer and blind:
        raise ValueError("attention_mask hides every key of a sequence: here True hides a key, unlike in transformers")
    if key is not None:
        _last[:] = [(weakref.ref(mask), key, answer)]
    return bool(answer)


def window_of(attn_mask_type: str, window_size: Window = None) -> tuple[int, int]:
    """As in TransformerEngine, the type decides whether the future is hidden, even if the window says otherwise."""
    left, right = window_size or (-1, -1)
    return left, 0 if "causal" in attn_mask_type else -1 if (left, right) == (-1, 0) else right


def aligned(
    options: dict[str, Any], kind: str, window: Window, bottom_right: bool | None, q: Tensor, k: Tensor
) -> dict[str, Any]:
    """Return `options` with the causal mask and the window, which Octavo itself aligns only bottom right."""
    causal, (left, right) = "causal" in kind, window_of(kind, window)
    banded = left >= 0 or right >= 0
    top_left = not kind.endswith("bottom_right") if causal else bottom_right is False
    axis, alibi = options["layout"].replace("t", "s").index("s"), options["alibi"] is not False
    if not top_left or not (banded or alibi) or _same_lengths(options, q.shape[axis] == k.shape[axis]):
        return options | {
            "causal": causal,
            "window": (left, right) if left >= 0 or (right >= 0 and not causal) else None,
        }
    if alibi or options["layout"] == "thd":
        refuse(
            "top-left alignment of unequal lengths, with ALiBi or 'thd',", "octavo.torch.attention aligns bottom right"
        )
    ones = torch.ones(q.shape[axis], k.shape[axis], dtype=torch.bool, device=q.device)
    hidden = (ones.tril(-left - 1) if left >= 0 else ~ones) | (ones.triu(right + 1) if right >= 0 else ~ones)
    return options | {"mask": hidden | options["mask"] if "mask" in options else hidden}


def _same_lengths(options: dict[str, Any], same_shape: bool) -> bool:
    for name in ("lengths", "cu_seqlens"):
        if name in options:
            own, others = options[name], options[f"kv_{name}"]
            return own is None or others is None or own is others or torch.equal(own, others)
    return same_shape
