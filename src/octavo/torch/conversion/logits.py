"""Logits that are computed only if something reads them.

They are a tensor with a shape, a dtype and a place in autograd's graph, but no memory yet. Scaling, soft-capping,
casting and selecting tokens give another such tensor, and `F.cross_entropy` of one becomes `linear_cross_entropy`. Any
other op first computes the values, by the very ops that were put off. So what a model does with its logits need not be
known: the loss is fused just when it is that cross-entropy.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.plan.loss import REDUCTIONS
from octavo.recipes import Recipe
from octavo.torch import _private, checks
from octavo.torch.ops.arguments import output_dtype
from octavo.torch.ops.cross_entropy.api import linear_cross_entropy

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]

_VIEWS = aten.view.default, aten.slice.Tensor, aten.detach.default
# Inference mode hands these over whole.
_COMPOSITES = aten.to.dtype, aten.contiguous.default, aten.reshape.default
# These reach for memory without running an op.
_READERS = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.numpy, Tensor.tolist, Tensor.share_memory_),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__array__),
    *(Tensor.__dlpack__, Tensor.__cuda_array_interface__.__get__, Tensor.data.__get__),  # type: ignore[attr-defined]
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_WATCHERS = Tensor.retain_grad, Tensor.register_hook, Tensor.backward, torch.autograd.backward, torch.autograd.grad
# Within these bounds the product of a few factors is one that the loss takes.
_LEAST, _MOST = 1e-12, 1e12
# A loop holds its last outputs until it has the next. Logits that outlive this many more calls are being collected.
_CALLS = 2
_THREAD = threading.local()


class Source:
    """What one call of a head's logits come from.

    Attributes:
        inputs: x, the weight and the bias, in autograd's graph. None once the model's forward has ended.
        shards: the last two again, if ranks share their rows. The inputs then have them gathered, at a fraction of
            what the logits would cost, so that one rank alone may read those.
        watch: whether someone is `waiting` for a gradient of these logits.
        made: the lazy tensors that come from it.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe | None) -> None:
        self.dtype, self.recipe, self.watch = output_dtype(x), recipe, SimpleNamespace(waiting=False)
        self.made: list[weakref.ref[LazyLogits]] = []
        self.shards = (weight, bias) if hasattr(weight, "placements") else None
        if self.shards:
            weight, bias = _Whole.apply(weight), None if bias is None else _Whole.apply(bias)  # type: ignore[no-untyped-call]
        # x may also be one of the model's outputs, which its owner is free to change.
        self.inputs: tuple[Any, ...] | None = x.to(self.dtype, copy=True), weight, bias
        self._values: list[Any] = [None if each is None else each.detach() for each in self.inputs]

    def logits(self) -> Tensor:
        y: Tensor = _Head.apply(self, *self.inputs or ())  # type: ignore[no-untyped-call]
        return y

    def close(self) -> None:
        """Copy the parameters. Nothing tells of every write to one, and FSDP frees them, so only a copy stays right."""
        self.inputs, copy = None, self.shards is None or self.shards[0].device_mesh.size() == 1  # type: ignore[attr-defined]
        self._values[1:] = [None if each is None else each.to(self.dtype, copy=copy) for each in self._values[1:]]
        # Only the stream that made an earlier call's values is sure to have them.
        device = self._values[0].device
        stream = _private.raw_stream(device.index) if device.type == "cuda" else None
        recent = vars(_THREAD).setdefault("sources", {}).setdefault((device, stream), [])
        recent.append(weakref.ref(self))
        if len(recent) > _CALLS and (kept := recent.pop(0)()) is not None:
            kept._shrink()

    def _shrink(self) -> None:
        """Compute the logits that someone keeps, if they take less memory than the copy does."""
        with _private.without_subclasses():
            unread = [each for made in self.made if (each := made()) is not None and each._formula is not None]
            if sum(each.nbytes for each in unread if each._viewed is None) < self._values[1].nbytes:
                for each in unread:
                    each._read()

    def compute(self, steps: Sequence[Step]) -> Tensor:
        return _compute(self._values, self.dtype, steps)


def _compute(inputs: Sequence[Any], dtype: torch.dtype, steps: Sequence[Step]) -> Tensor:
    with torch.autocast(inputs[0].device.type, enabled=False):
        x, weight, bias = (None if each is None else each.to(dtype) for each in inputs)
        values = F.linear(x, weight, bias).contiguous()  # type: ignore[arg-type]
        for step in steps:
            values = step(values)
    return values


@dataclass(frozen=True)
class _Formula:
    """The `steps` that follow the head. They give cap * tanh(scale * y), or scale * y, for the `rows` of its input."""

    source: Source
    steps: tuple[Step, ...] = ()
    rows: tuple[Step, ...] = ()
    scale: float = 1.0
    cap: float | None = None

    def then(self, op: Any, arguments: Sequence[Any], options: dict[str, Any], **changes: Any) -> "_Formula":
        return replace(self, steps=(*self.steps, lambda values: op(values, *arguments, **options)), **changes)


class LazyLogits(Tensor):
    """Once it has been read, this has memory and is an ordinary tensor in all but its class."""

    _formula: _Formula | None
    _viewed: "LazyLogits | None"
    _watch: SimpleNamespace

    @staticmethod
    def make(formula: _Formula, like: Tensor, device: torch.device, viewed: Any = None) -> "LazyLogits":
        made: LazyLogits = _private.without_memory_like(LazyLogits, like, device)
        made._formula, made._viewed, made._watch = formula, viewed, formula.source.watch
        formula.source.made.append(weakref.ref(made))
        return made

    def _unread(self) -> _Formula | None:
        """Return the formula, unless this or what it views has memory, which may have been written to since."""
        return self._formula if self._viewed is None or self._viewed._unread() else None

    def _read(self) -> None:
        viewed, formula = self._viewed, self._formula
        if formula is None:
            return
        if viewed is not None:
            viewed._read()
        with torch.no_grad(), _private.without_dispatch():
            values = formula.source.compute(formula.steps) if viewed is None else formula.steps[-1](viewed)
            _private.give_memory(self, values)
        self._formula = self._viewed = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _private.without_subclasses():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if func in _READERS:
                args = aten.alias(args[0]), *args[1:]
            elif func == _SET_DATA:
                for each in _lazy_among(args):
                    each._read()
            elif func in _WATCHERS and not _is_fsdps(args):
                for each in _lazy_among(args, kwargs):
                    each._watch.waiting = True
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):
            return NotImplemented
        if func in _COMPOSITES:
            return func.decompose(*args, **kwargs)
        formula = args[0]._unread() if args and type(args[0]) is cls else None
        if formula is not None and (later := _put_off(formula, func, args[0], args[1:], kwargs)) is not None:
            return later
        for each in _lazy_among(args, kwargs):
            each._read()
        with _private.without_dispatch():
            return func(*args, **kwargs)


def _lazy_among(*trees: Any) -> list[LazyLogits]:
    return [leaf for leaf in _private.tree_flatten(trees)[0] if type(leaf) is LazyLogits]


def _is_fsdps(arguments: Sequence[Any]) -> bool:
    """Whether a hook is FSDP's, which it puts on every output to learn that backward has begun."""
    hook = getattr(arguments[-1], "func", arguments[-1])
    return callable(hook) and (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


def _put_off(formula: _Formula, op: Any, y: LazyLogits, rest: Sequence[Any], options: dict[str, Any]) -> Any:
    """Return op(y, *rest, **options) unread, or None if the loss could not be told from it."""
    if op in _VIEWS:
        return _view(formula, op, y, rest, options)
    dtype, changes = y.dtype, dict[str, float]()
    if op in (aten.mul.Tensor, aten.div.Tensor) and type(rest[0]) in (int, float) and rest[0] > 0:
        factor = rest[0] if op is aten.mul.Tensor else 1 / rest[0]
        changes = {"scale": formula.scale * factor} if formula.cap is None else {"cap": formula.cap * factor}
    elif op is aten.tanh.default and formula.cap is None:
        changes = {"cap": 1.0}
    elif _private.is_cast(op) or op is aten.clone.default:
        dtype = options.get("dtype", dtype)
        usual = {"dtype": checks.FLOATS, "device": [y.device], "layout": [y.layout], "pin_memory": [False]}
        usual["memory_format"] = torch.contiguous_format, torch.preserve_format
        if any(value not in usual.get(name, ()) for name, value in options.items()):
            return None
    else:
        return None
    if not all(_LEAST <= value <= _MOST for value in changes.values()):
        return None
    like = torch.empty(y.shape, dtype=dtype, device="meta")
    return LazyLogits.make(formula.then(op, rest, options, **changes), like, y.device)


def _view(formula: _Formula, op: Any, y: LazyLogits, rest: Sequence[Any], options: dict[str, Any]) -> Any:
    whole = torch.empty(0, dtype=y.dtype, device="meta").set_(
        torch.UntypedStorage(0, device="meta"), y.storage_offset(), y.shape, y.stride()
    )
    like = op(whole, *rest, **options)
    if like.shape[-1:] != y.shape[-1:]:
        return None
    shape, rows = like.shape[:-1], formula.rows
    if like.shape != y.shape:
        rows += (lambda x: x.reshape(*shape, x.shape[-1]) if op is aten.view.default else op(x, *rest, **options),)
    # A view is an inference tensor just if its base is, in whichever mode it is taken.
    with torch.inference_mode(y.is_inference()):
        return LazyLogits.make(formula.then(op, rest, options, rows=rows), like, y.device, y)


def _cross_entropy(input: Any, target: Any, **options: Any) -> Tensor | None:
    """Return the fused loss, or None if this call is not one that `linear_cross_entropy` defines."""
    formula = input._unread() if type(input) is LazyLogits else None
    if formula is None or (inputs := formula.source.inputs) is None or input.ndim != 2:
        return None
    taken = {name: options[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    others = [value for name, value in options.items() if name not in taken]
    indices = type(target) is Tensor and target.dtype == torch.int64 and target.shape == input.shape[:1]
    if not indices or any(value is not None for value in others) or taken["reduction"] not in REDUCTIONS:
        return None
    (x, weight, bias), source, kind = inputs, formula.source, input.device.type
    for step in formula.rows:
        x = step(x)
    dtype, scale = torch.float32 if torch.is_autocast_enabled(kind) else input.dtype, formula.scale * (formula.cap or 1)
    weight, bias = source.shards or (weight, bias)
    options = {"recipe": source.recipe, "softcap": formula.cap, "logit_scale": scale, "split": bool(source.shards)}
    # The loss may be taken under another autocast than the head was.
    with torch.autocast(kind, source.dtype, enabled=source.dtype != torch.float32):
        loss = linear_cross_entropy(x, weight, target, bias, **options, **taken).to(dtype)
    if not loss.requires_grad:
        return loss
    steps, head_dtype = formula.steps, source.dtype

    def unfused(upstream: Tensor, target: Tensor, *inputs: Any) -> Tensor:
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = _compute(inputs, head_dtype, steps)
            loss = F.cross_entropy(logits.to(dtype), target, **taken)
        return torch.autograd.grad(loss, logits, upstream, create_graph=higher)[0]

    routed: Tensor = _Route.apply(loss, input, source.watch, unfused, target, *inputs)  # type: ignore[no-untyped-call]
    return routed


class _Whole(torch.autograd.Function):
    """`full_tensor`, which makes no gradient of zeros where none comes."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.layout = x.device_mesh, x.placements
        return x.full_tensor()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        from torch.distributed.tensor import distribute_tensor

        return None if dy is None else distribute_tensor(dy, *ctx.layout, src_data_rank=None)


class _Head(torch.autograd.Function):
    """The head's place in the graph, for the gradients that do reach the logits."""

    @staticmethod
    def forward(ctx: Any, source: Source, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        like = torch.empty((*x.shape[:-1], len(weight)), dtype=source.dtype, device="meta")
        return LazyLogits.make(_Formula(source), like, x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        (x, weight), (_, of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, len(weight))
        dx = dy @ weight.to(dy.dtype) if of_x else None
        dweight = rows.mT @ x.reshape(len(rows), -1) if of_weight else None
        return None, dx, dweight, rows.sum(0) if of_bias else None


class _Route(torch.autograd.Function):
    """Sends the loss's gradient to the fused op, or through the logits if someone is waiting for it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, watch: Any, unfused: Any, *tensors: Tensor | None) -> Tensor:
        ctx.watch, ctx.unfused = watch, unfused
        ctx.save_for_backward(*tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ways = (None, ctx.unfused(upstream, *ctx.saved_tensors)) if ctx.watch.waiting else (upstream, None)
        return *ways, *[None] * (len(ctx.needs_input_grad) - 2)
