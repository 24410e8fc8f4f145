"""Numbers that are known only at run time, such as a token count or an address.

Code that is written for ints runs on symbols unchanged, and leaves behind the expressions that it computed. Where it
branches, it goes the way of the call being traced, and leaves a guard: a condition under which the same way is right.
"""

import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any


class Symbol:
    """The result of `function(*operands)`, or without a function, something that the caller will supply.

    Attributes:
        value: what it is in the call being traced.
        guards: that call's conditions, each true in it. A symbol that belongs to no call has none, and no value.
    """

    __slots__ = ("function", "guards", "operands", "value")

    def __init__(
        self, function: Any = None, operands: tuple[Any, ...] = (), value: Any = None, guards: list[Any] | None = None
    ) -> None:
        self.function, self.operands, self.value, self.guards = function, operands, value, guards

    def then(self, function: Callable[..., Any], value: Any) -> Any:
        """Return `function` of this, which in the call being traced is `value`."""
        return Symbol(function, (self,), value, self.guards)

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def __bool__(self) -> bool:
        if self.guards is None:
            raise TypeError("a size that stands for any value cannot decide a branch")
        self.guards.append(self if self.value else apply(operator.not_, self))
        return bool(self.value)

    def __neg__(self) -> Any:
        return apply(operator.sub, 0, self)

    # Equality is a guard, so a cache must never take a symbol for a key.
    __hash__ = None  # type: ignore[assignment]


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)`: now, or as a symbol if an operand is one. The function must be pure."""
    for operand in operands:
        if type(operand) is Symbol:
            value = None if operand.guards is None else function(*map(traced, operands))
            return Symbol(function, operands, value, operand.guards)
    return function(*operands)


def traced(number: Any) -> Any:
    """Return a number's value in the call being traced. No guard is left, so it may steer only what is free to vary."""
    return number.value if type(number) is Symbol else number


def settle(number: Any) -> Any:
    """Return a number's value, and guard that it has it. Each other value costs a trace, so there must be few."""
    value = traced(number)
    bool(number == value)
    return value


def least(a: Any, b: Any) -> Any:
    """`min`, without a guard."""
    return apply(min, a, b)


def most(a: Any, b: Any) -> Any:
    """`max`, without a guard."""
    return apply(max, a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`. Through `apply`, it leaves no guard."""
    return a if condition else b


def row(*numbers: Any) -> tuple[Any, ...]:
    """A tuple, through `apply`."""
    return numbers


def walk(numbers: Iterable[Any], known: Container[int]) -> Iterator[Symbol]:
    """Yield the symbols in `numbers`, each after its operands. The caller adds each one's id to those that are `known`.

    It does not recurse, since a sum over a list's members is as deep as the list is long.
    """
    pending = [(number, False) for number in numbers if type(number) is Symbol]
    while pending:
        symbol, opened = pending.pop()
        if opened:
            yield symbol
        elif id(symbol) not in known:
            pending += [(symbol, True), *[(each, False) for each in symbol.operands if type(each) is Symbol]]


def substitute(number: Any, known: dict[int, Any]) -> Any:
    """Return a number with the symbols whose ids are in `known` replaced. What is found on the way is added there."""
    if type(number) is not Symbol:
        return number
    if id(number) not in known:
        for symbol in walk([number], known):
            operands = [known[id(each)] if type(each) is Symbol else each for each in symbol.operands]
            same = all(map(operator.is_, operands, symbol.operands))
            known[id(symbol)] = symbol if same else apply(symbol.function, *operands)
    return known[id(number)]


# The operators that symbols have, as Python spells them.
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "lshift": "<<", "or_": "|"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.or_: 0, operator.mul: 1, operator.floordiv: 1}


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is not Symbol:
            if function is operator.mul and other == 0:
                return 0
            if other == _NEUTRAL.get(function) and not (reflected and function in (operator.sub, operator.floordiv)):
                return self
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], bool]:
    return lambda self, other: bool(apply(function, self, other))


for _name in ARITHMETIC:
    setattr(Symbol, f"__{_name.strip('_')}__", _arithmetic(getattr(operator, _name), False))
    setattr(Symbol, f"__r{_name.strip('_')}__", _arithmetic(getattr(operator, _name), True))
for _name in COMPARISONS:
    setattr(Symbol, f"__{_name}__", _comparison(getattr(operator, _name)))
