"""transformers' causal masks as sequence bounds, in a tensor that becomes the dense mask for whoever looks inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from octavo.torch import _private
from octavo.torch.ops.attention import causal


def _of_dense(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.dense(), name)(*args, **kwargs)


def _lending(name: str) -> Any:
    """Whoever has the memory may write to it unseen, so this counts as a write."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        torch.autograd.graph.increment_version(self)
        return _of_dense(name)(self, *args, **kwargs)

    return method


class LazyMask(Tensor):
    """A mask [B, 1, S, S] with no memory. Any op on it builds transformers' own, so code that reads it stays right.

    Attributes:
        bounds: of its sequences, or None if each row is one.
        left: how many keys a query sees before itself, or -1 for all.
    """

    bounds: causal.Bounds | None
    left: int
    sizes: tuple[int, int]
    _build: Callable[[], Tensor]
    # The dense mask, once there is one. Aliases share the list.
    _built: list[Tensor]

    # These reach for memory without running an op. A `__torch_function__` would cost each layer time.
    tolist, __deepcopy__, __reduce_ex__ = map(_of_dense, ("tolist", "__deepcopy__", "__reduce_ex__"))
    data_ptr, numpy, __dlpack__, share_memory_ = map(_lending, ("data_ptr", "numpy", "__dlpack__", "share_memory_"))

    def intact(self) -> bool:
        """Whether the bounds still stand for it, since nothing has written to it."""
        return not self._built or not (torch.compiler.is_compiling() or self.is_inference() or _private.version(self))

    def dense(self) -> Tensor:
        if not self._built and torch.compiler.is_compiling():
            return self._build()
        if not self._built:
            self._built.append(self._build().contiguous())
        return self._built[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # Checkpointing detaches a layer's arguments.
            return _lazy(args[0].dtype, args[0].device, **vars(args[0]))
        args, kwargs = _private.tree_map(lambda x: x.dense() if isinstance(x, cls) else x, (args, kwargs or {}))
        return func(*args, **kwargs)


def _lazy(dtype: torch.dtype, device: torch.device, **fields: Any) -> LazyMask:
    batch, length = fields["sizes"]
    mask: LazyMask = _private.without_memory(LazyMask, (batch, 1, length, length), dtype, device)
    vars(mask).update(fields)
    return mask


def create(theirs: Callable[..., Any], additive: bool, options: dict[str, Any]) -> Any:
    """Return what `theirs` would for these `options`, as a `LazyMask` if bounds can stand for it.

    `theirs` is transformers' function of SDPA's masks, or of eager attention's `additive` ones.
    """
    batch, length, real = options["batch_size"], options["q_length"], options.get("attention_mask")
    device, pattern = torch.device(options.get("device", "cpu")), _pattern(options.get("mask_function"))
    if pattern is None or device.type not in ("cpu", "cuda") or not _is_square(options):
        return theirs(**options)
    window, documents = pattern
    left = window - 1 if window < length else -1
    if documents is not None and real is None and _is_table(documents, batch, length):
        bounds = _packed(documents, device)
    elif documents is None and real is None:
        bounds = None
    elif documents is None and _is_table(real, batch, length) and (additive or _may_read(real, options)):
        runs = _runs(real)
        if runs is None:
            return theirs(**options)
        bounds = None if set(runs) == {(0, length)} else causal.padded(runs, length, device)
    else:
        return theirs(**options)
    if bounds is None and window > length and not additive and options.get("allow_is_causal_skip", True):
        return None
    build = functools.partial(theirs, **options | {"allow_is_causal_skip": False})
    dtype = options.get("dtype", torch.float32) if additive else torch.bool
    return _lazy(dtype, device, bounds=bounds, left=left, sizes=(batch, length), _build=build, _built=[])


def _is_square(options: dict[str, Any]) -> bool:
    """Whether the keys are the queries, as they are beside a cache that starts empty, and values can be read."""
    from transformers.utils.import_utils import is_tracing

    numbers = [options.get(name, 0) for name in ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")]
    if any(type(number) is not int for number in numbers):
        return False
    batch, queries, keys, *offsets = numbers
    return batch > 0 and queries == keys > 1 and not (any(offsets) or is_tracing() or _private.transformed())


def _is_table(x: Any, batch: int, length: int) -> TypeGuard[Tensor]:
    return type(x) is Tensor and x.shape == (batch, length)


def _pattern(function: Any) -> tuple[Any, Tensor | None] | None:
    """Return the window and each token's document, if a mask function is causal and has no other term."""
    from transformers import masking_utils

    conjunction, sliding, packing = _codes()
    window, documents, is_causal, terms = torch.inf, None, False, [function]
    while terms:
        term = terms.pop()
        code = getattr(term, "__code__", None)
        if term is masking_utils.causal_mask_function:
            is_causal = True
        elif code is conjunction:
            terms += _argument(term)
        elif code is sliding and type(size := _argument(term)) is int and size > 0:
            window = min(window, size)
        elif code is packing and documents is None:
            documents = _argument(term)
        else:
            return None
    return (window, documents) if is_causal else None


@functools.cache
def _codes() -> list[Any]:
    """transformers describes a mask by nested closures, each of which is known by its code."""
    from transformers import masking_utils as m

    return [
        term.__code__ for term in (m.and_masks(), m.sliding_window_overlay(1), m.packed_sequence_mask_function(None))
    ]


def _argument(term: Any) -> Any:
    (cell,) = term.__closure__
    return cell.cell_contents


def _packed(documents: Tensor, device: torch.device) -> causal.Bounds:
    """The model has just waited to learn that there are documents, so the device is idle and this is only a copy."""
    documents = documents.cpu()
    first = documents.diff(prepend=documents[:, :1] - 1) != 0
    return causal.packed(first.flatten().nonzero().flatten().tolist(), documents.numel(), device)


def _may_read(real: Tensor, options: dict[str, Any]) -> bool:
    """Whether the model waits for the device here anyway. It does for each mask but that of a window within the row."""
    if real.is_cpu or "full_attention" in (getattr(options["config"], "layer_types", None) or ()):
        return True
    return options.get("allow_is_causal_skip", True) and (options.get("local_size") or torch.inf) > options["kv_length"]


def _runs(real: Tensor) -> list[tuple[int, int]] | None:
    """Return where each row's real tokens start and stop, or None if padding lies between some."""
    real = real.cpu().bool().byte()
    counts, starts, spare = real.sum(1), real.argmax(1), real.flip(1).argmax(1)
    if ((counts > 0) & (starts + counts + spare != real.shape[1])).any():
        return None
    return list(zip(starts.tolist(), (starts + counts).tolist(), strict=True))
