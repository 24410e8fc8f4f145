"""Turns a sequence of launches into a program: one flat Python function that serves any sizes and addresses.

The sequence runs once, on symbols, in a `Context`. Its program checks the guards, allocates, writes the fields that
vary into arguments that are otherwise packed already, and launches.
"""

import collections
import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from octavo import symbols
from octavo.hopper import structs, workspace
from octavo.hopper.arrays import ITEM_BYTES, Array, contiguous, round_up
from octavo.hopper.driver import Device
from octavo.hopper.kernel import Kernel
from octavo.hopper.replays import Replays
from octavo.hopper.structs import TensorMap
from octavo.hopper.workspace import Buffer
from octavo.symbols import Symbol

# Stands for an address that an allocator has yet to give. Only its alignment is ever asked about.
ALLOCATED = 1 << 40
_SCRATCH_ALIGNMENT, _MAP_ALIGNMENT = 512, 64
_MOST_VARIANTS = 64
_SPELLINGS: dict[Any, str] = {
    **{
        getattr(operator, name): f"{{}} {sign} {{}}"
        for name, sign in (symbols.ARITHMETIC | symbols.COMPARISONS).items()
    },
    operator.not_: "not {}",
    operator.getitem: "{}[{}]",
    symbols.where: "{1} if {0} else {2}",
    min: "{0} if {0} < {1} else {1}",
    max: "{0} if {0} > {1} else {1}",
}


class Launch(NamedTuple):
    kernel: Kernel
    ctas: int
    fields: list[tuple[int, str, Any]]
    lasting: bool


class Context:
    """Takes down a sequence's buffers and launches. A sequence may set `replayed`, for `Replays` of its program."""

    def __init__(self, sm_count: int, spare_sms: int = 0) -> None:
        self.sm_count, self.spare_sms, self.replayed = sm_count, spare_sms, False
        self.launches: list[Launch] = []
        self._guards: list[Any] = []
        self._arguments: list[Symbol] = []
        self._scratch: list[Buffer] = []
        self._results: list[Buffer] = []

    def argument(self, value: Any = None) -> Any:
        """Add an argument to the program. A number comes with its `value` in the call being traced."""
        self._arguments.append(Symbol(None, (), value, self._guards))
        return self._arguments[-1]

    def now(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return what a function says of the world at this call. The program asks it again."""
        return Symbol(function, operands, function(*operands), self._guards)

    def later(self, function: Callable[..., Any], *operands: Any) -> Symbol:
        """Return a call that only the program makes, such as an allocation."""
        return Symbol(function, operands, None, self._guards)

    def result(self, owner: Symbol, address: Callable[[Any], int], shape: tuple[int, ...], dtype: str) -> Array:
        """Return a new contiguous array of the framework's, aligned to 16 bytes, for the sequence to fill."""
        self._results.append(Buffer(owner.then(address, ALLOCATED), math.prod(shape) * ITEM_BYTES[dtype]))
        return contiguous(self._results[-1].pointer, shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Return a contiguous scratch array. It has memory from the first launch that uses it until the last."""
        size = round_up(math.prod(shape) * ITEM_BYTES[dtype], _SCRATCH_ALIGNMENT)
        self._scratch.append(Buffer(Symbol(None, (), ALLOCATED, self._guards), size))
        return contiguous(self._scratch[-1].pointer, shape, dtype)

    def launch(self, kernel: Kernel, ctas: int, arguments: dict[str, Any], lasting: bool = False) -> None:
        """Start `ctas` CTAs. With `lasting`, the kernel stores the addresses in its arguments for later ones to use."""
        layout = structs.layout_of(f"{kernel.type}::Arguments")
        self.launches.append(Launch(kernel, ctas, sorted(structs.fields(layout, arguments), key=_OFFSET), lasting))

    def finish(self, allocate: Callable[[int], Symbol], address: Callable[[Any], int], returned: Any) -> "Program":
        """`allocate` is called with the workspace's bytes, if there are any."""
        buffers = {id(buffer.pointer): buffer for buffer in self._scratch + self._results}
        for index, launch in enumerate(self.launches):
            for buffer in map(buffers.__getitem__, buffers.keys() & _used(launch).keys()):
                buffer.first = min(buffer.first, index)
                buffer.last = max(buffer.last, len(self.launches) if launch.lasting else index)
        scratch = [buffer for buffer in self._scratch if buffer.last >= 0]
        places = workspace.place(scratch, self._results, lambda size: allocate(size).then(address, ALLOCATED))
        known = dict.fromkeys(buffers, ALLOCATED)
        guards = [symbols.substitute(guard, known) for guard in self._guards]
        for buffer, place in zip(scratch, places, strict=True):
            buffer.pointer.function, buffer.pointer.operands = operator.add, place
        pointers = [buffer.pointer for buffer in scratch]
        return Program(
            self._arguments, guards, pointers, self.launches, returned, self.replayed and bool(self.launches)
        )


_OFFSET = operator.itemgetter(0)


def _behind(numbers: list[Any]) -> dict[int, Symbol]:
    """Return all the symbols that some numbers are computed from, by id."""
    found: dict[int, Symbol] = {}
    for symbol in symbols.walk(numbers, found):
        found[id(symbol)] = symbol
    return found


def _used(launch: Launch) -> dict[int, Symbol]:
    return _behind([v.pointer if type(v) is TensorMap else v for _, _, v in launch.fields])


def _givens(launches: list[Launch]) -> list[Symbol]:
    """Return the numbers that decide all of the launches: arguments, and what is read off arrays."""
    fields = [value for launch in launches for _, _, value in (*launch.fields, (0, "", launch.ctas))]
    found = _behind([each for value in fields for each in (value if type(value) is TensorMap else [value])]).values()
    opaque = {id(symbol) for symbol in found if symbol.value is None}
    return [s for s in found if id(s) not in opaque and (not s.operands or opaque.intersection(map(id, s.operands)))]


class _Text:
    """Python source that computes each symbol once. Only integers are spelt out; all else goes by a name."""

    def __init__(self, arguments: list[Symbol]) -> None:
        self.names = {id(argument): f"a{index}" for index, argument in enumerate(arguments)}
        self.lines = [f"def run(stream, {', '.join(self.names.values())}):"]
        self.globals: dict[str, Any] = {}
        self._computed: dict[str, str] = {}

    def __call__(self, *values: Any) -> str:
        return ", ".join(map(self.name, values))

    def name(self, value: Any) -> str:
        if isinstance(value, int):
            return f"({value:d})"
        if id(value) not in self.names and type(value) is Symbol:
            for symbol in symbols.walk([value], self.names):
                self.names[id(symbol)] = self._compute(symbol)
        elif id(value) not in self.names:
            self.names[id(value)] = f"g{len(self.names)}"
            self.globals[self.names[id(value)]] = value
        return self.names[id(value)]

    def _compute(self, symbol: Symbol) -> str:
        operands = [*map(self.name, symbol.operands)]
        spelling = "{}, " * len(operands) if symbol.function is symbols.row else _SPELLINGS.get(symbol.function)
        text = spelling.format(*operands) if spelling else f"{self.name(symbol.function)}({', '.join(operands)})"
        # Two allocations of one size are not one.
        if text not in self._computed or symbol.value is None:
            self._computed[text] = f"v{len(self.lines)}"
            self.lines.append(f"v{len(self.lines)} = {text}")
        return self._computed[text]


class Program:
    """The launches of a sequence, for all arguments that meet its guards. `source` shows what a call does."""

    def __init__(
        self, arguments: Any, guards: Any, pointers: Any, launches: list[Launch], returned: Any, replayed: bool
    ) -> None:
        text = _Text(arguments)
        checked = set()
        for guard in guards:
            if type(guard) is Symbol and text(guard) not in checked:
                checked.add(text(guard))
                text.lines.append(f"if not {text(guard)}: return None")
        # An allocator may change the thread's context, so all allocation comes before the device's is entered.
        ending = f"return [{text(*returned)}]"
        text(*[each for each in _behind(pointers).values() if each.value is None])
        start = len(text.lines)
        if replayed:
            text.lines.append(f"key = {', '.join(dict.fromkeys(map(text, _givens(launches))))},")
            text.lines.append(f"if replays.replay(key, stream): {ending}")
        self._launches = [self._write(text, index, launch) for index, launch in enumerate(launches)]
        if replayed:
            text.lines.append(f"replays.note(key, stream, {text(*[launch.ctas for launch in launches])})")
        text.lines[start:] = ["with device:", *[f"    {line}" for line in text.lines[start:]], f"    {ending}"]
        self.source = "\n    ".join(text.lines)
        self._code, self._globals = compile(self.source, "<octavo program>", "exec"), text.globals
        # Arguments are written in place, so each thread takes a copy of the function that no other is running.
        self._idle: dict[Device, list[Callable[..., Any]]] = collections.defaultdict(list)

    @staticmethod
    def _write(text: _Text, index: int, launch: Launch) -> tuple[Kernel, bytes, dict[int, str]]:
        """Add a launch's lines. Return its kernel, the part of its arguments that is fixed, and its maps' dtypes."""
        fixed = bytearray(structs.layout_of(f"{launch.kernel.type}::Arguments").size)
        varying = [field for field in launch.fields if type(field[2]) is Symbol]
        maps = {offset: value for offset, _, value in launch.fields if type(value) is TensorMap}
        for offset, code, value in launch.fields:
            if type(value) not in (Symbol, TensorMap):
                struct.pack_into(code, fixed, offset, value)
        # One call writes them all, and so it must write the fixed bytes between them again.
        codes, values, end = "=", [], varying[0][0] if varying else 0
        for offset, code, value in varying:
            codes += f"{offset - end}s{code}" if offset > end else code
            values += [bytes(fixed[end:offset]), value] if offset > end else [value]
            end = offset + struct.calcsize(code)
        if varying:
            pack = text(struct.Struct(codes).pack_into)
            text.lines.append(f"{pack}(arguments{index}, {varying[0][0]}, {text(*values)})")
        for offset, value in maps.items():
            # The driver refuses an array with no rows, and no kernel uses the map of one.
            text.lines.append(f"if {text(value.y)}: encode{index}_{offset}({text(*value[1:])})")
        text.lines.append(f"launch{index}({text(launch.ctas)}, stream)  # {launch.kernel.name}")
        return launch.kernel, bytes(fixed), {offset: value.dtype for offset, value in maps.items()}

    def load(self, device: Device) -> None:
        """Make a copy of the function for a device, which loads the kernels that it lacks."""
        names: dict[str, Any] = self._globals | {"device": device}
        for index, (kernel, fixed, maps) in enumerate(self._launches):
            memory = bytearray(len(fixed) + _MAP_ALIGNMENT)
            skip = -(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + min(maps, default=0)) % _MAP_ALIGNMENT
            names[f"arguments{index}"] = arguments = memoryview(memory)[skip : skip + len(fixed)]
            arguments[:] = fixed
            names[f"launch{index}"] = device.launcher(kernel, arguments)
            names |= {f"encode{index}_{at}": device.encoder(dtype, arguments[at:]) for at, dtype in maps.items()}
        names["replays"] = Replays(device, [(each[0], names[f"arguments{i}"]) for i, each in enumerate(self._launches)])
        exec(self._code, names)
        self._idle[device].append(names["run"])

    def __call__(self, device: Device, stream: int, arguments: Sequence[Any]) -> list[Any] | None:
        """Return what was given to `finish`; or None, with nothing done, if the arguments need another program."""
        idle = self._idle[device]
        try:
            function = idle.pop()
        except IndexError:
            self.load(device)
            return self(device, stream, arguments)
        try:
            return function(stream, *arguments)
        finally:
            idle.append(function)


@functools.lru_cache(maxsize=4096)
def variants(_sm_count: int, _spare_sms: int, _key: Hashable) -> list[Program]:
    """Return the programs that have been traced for a key, the one used last first."""
    return []


def run(device: Device, stream: int, key: Hashable, arguments: Sequence[Any], trace: Callable[[Context], Any]) -> Any:
    """Run a program for `key`, which is all that a sequence depends on beside the program's `arguments`."""
    programs = variants(device.sm_count, device.spare_sms, key)
    for program in programs:
        if (results := program(device, stream, arguments)) is not None:
            if program is not programs[0]:
                programs[:] = program, *[other for other in programs if other is not program]
            return results
    program = trace(Context(device.sm_count, device.spare_sms))
    programs[:] = program, *programs[: _MOST_VARIANTS - 1]
    results = program(device, stream, arguments)
    assert results is not None, "a program refused the call that it was traced from"
    return results
