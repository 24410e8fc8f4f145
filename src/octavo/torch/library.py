"""Registers backend functions as custom ops, which compilers treat as one opaque step."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from octavo.formats import Format
from octavo.recipes import Recipe
from octavo.torch.checks import FLOATS
from octavo.torch.quantized import Quantized, assemble

Function = TypeVar("Function", bound=Callable[..., Any])
# For each differentiable input of a layer: the dtype of its gradient, or None if nobody needs one.
Grads = tuple[torch.dtype | None, ...]

_PLAIN = (Tensor, torch.nn.Parameter)
_GRAD_DTYPES = (None, *FLOATS)
_format = functools.cache(Format.from_key)
_recipe = functools.cache(Recipe.from_key)


class _Codec(NamedTuple):
    """How one Python argument crosses the dispatcher as arguments of the schema's `types`."""

    types: tuple[str, ...]
    encode: Callable[[Any], tuple[Any, ...]] = lambda value: (value,)
    decode: Callable[..., Any] = lambda value: value


def _encode_operand(q: Tensor | Quantized | None) -> tuple[Any, ...]:
    if isinstance(q, Quantized):
        return q.data, q.scales, q.group_sizes, q.across, q.format.key, q.axis, q.dtype, q.rows, q.odd, q.tensor_scale
    return q, None, None, None, "", 0, None, None, False, None


def _decode_operand(data: Any, scales: Any, sizes: Any, across: Any, key: str, *rest: Any) -> Any:
    return assemble(data, scales, sizes, across, _format(key), *rest) if key else data


_OPERAND = _Codec(
    ("Tensor?",) * 4 + ("str", "int", "ScalarType?", "SymInt?", "bool", "Tensor?"), _encode_operand, _decode_operand
)
_CODECS: dict[Any, _Codec] = {
    Tensor: _Codec(("Tensor",)),
    Tensor | None: _Codec(("Tensor?",)),
    list[Tensor]: _Codec(("Tensor[]",)),
    bool: _Codec(("bool",)),
    int: _Codec(("SymInt",)),
    float: _Codec(("float",)),
    str: _Codec(("str",)),
    torch.dtype: _Codec(("ScalarType",)),
    Format: _Codec(("str",), lambda format: (format.key,), _format),
    Recipe: _Codec(("str",), lambda recipe: (recipe.key,), _recipe),
    Grads: _Codec(
        ("int[]",),
        lambda grads: ([_GRAD_DTYPES.index(dtype) for dtype in grads],),
        lambda codes: tuple(_GRAD_DTYPES[code] for code in codes),
    ),
    Quantized: _OPERAND,
    Quantized | None: _OPERAND,
    Tensor | Quantized: _OPERAND,
}
_RETURNS: dict[Any, str] = {None: "()", Tensor: "Tensor", list[Tensor]: "Tensor[]"}


def is_eager(*args: object) -> bool:
    """Whether the tensors among `args` hold real memory, and nothing is tracing or watching the ops that run."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for arg in args:
        if type(arg) is Quantized:
            arg = arg.data
        if type(arg) in _PLAIN:
            # The dispatcher gives memory to a gradient of zeros that has none, and its sign to a lazily negated view.
            if arg.is_meta or arg.is_neg() or arg._is_zerotensor():  # type: ignore[attr-defined]
                return False
        elif arg is not None and issubclass(type(arg), Tensor):
            return False
    return True


def opaque(fake: Callable[..., Any], mutates: str | None = None) -> Callable[[Function], Function]:
    """Register a function as a custom op. Plain eager calls skip the dispatcher, which costs tens of microseconds.

    The function is called with positional arguments, annotated with the keys of `_CODECS`. It returns None, a tensor
    or a list of tensors, none of which aliases an argument or another result. `fake` takes the same arguments and
    allocates results with the same strides. `mutates` names a tensor argument that is written to.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function, eval_str=True)
        codecs = [_CODECS[parameter.annotation] for parameter in signature.parameters.values()]
        declared = [
            f"Tensor(a!) {name}" if name == mutates else f"{kind} {name}{index or ''}"
            for name, codec in zip(signature.parameters, codecs, strict=True)
            for index, kind in enumerate(codec.types)
        ]

        def decoding(target: Callable[..., Any]) -> Callable[..., Any]:
            def call(*flat: Any) -> Any:
                values = iter(flat)
                return target(*[codec.decode(*itertools.islice(values, len(codec.types))) for codec in codecs])

            return call

        name = "_".join([*function.__module__.split(".")[-2:], function.__name__.strip("_")])
        schema = f"({', '.join(declared)}) -> {_RETURNS[signature.return_annotation]}"
        mutated: Sequence[str] = [mutates] if mutates else []
        definition = torch.library.custom_op(f"octavo::{name}", decoding(function), mutates_args=mutated, schema=schema)
        definition.register_fake(decoding(fake))
        op = getattr(torch.ops.octavo, name).default
        encoders = tuple(codec.encode for codec in codecs)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if is_eager(*args):
                return function(*args)
            return op(*[value for encode, arg in zip(encoders, args, strict=True) for value in encode(arg)])

        return cast(Function, call)

    return register
