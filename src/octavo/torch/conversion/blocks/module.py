"""Modules that run as a graph with fused parts, and finding them in a model."""

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import nn

from octavo.torch import _private
from octavo.torch.conversion import classes, norms
from octavo.torch.conversion.blocks import graph, layers, patterns, split
from octavo.torch.conversion.blocks.patterns import Found
from octavo.torch.conversion.blocks.reader import Reader, Unreadable
from octavo.torch.conversion.blocks.rewriting import Graph
from octavo.torch.conversion.norms import ConvertedNorm
from octavo.torch.nn import decoding

# How many programs are kept for the modules of one forward.
_KEPT = 32


class Program(NamedTuple):
    """A forward for the modules that pass its guards. It names children by path, so alike layers and copies share it.

    Attributes:
        run: takes the module and its arguments. It is None if nothing is fused.
        check: takes the module. Both return `graph.STALE` for one that fails a guard.
        covered: the children that it does not call.
    """

    run: Callable[..., Any] | None
    check: Callable[[nn.Module], Any]
    found: list[Found]
    covered: list[str]


# A module's name, the module, and its fused parts, whose layers are given by their paths in it.
Block = tuple[str, nn.Module, list[Found]]

_PROGRAMS: "weakref.WeakKeyDictionary[Any, list[Program]]" = weakref.WeakKeyDictionary()
_LATEST: "weakref.WeakKeyDictionary[nn.Module, Program]" = weakref.WeakKeyDictionary()


class ConvertedBlock(nn.Module):
    """What the class of a module with fused parts is combined with."""

    # `convert(model, blocks=False)` clears it. The class stays, since FSDP may have derived another from it.
    _octavo_fused = True

    @classes.stands_in
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._octavo_fused and _fuses(args, kwargs):
            latest = _LATEST.get(self)
            if latest is not None and latest.run and (result := latest.run(self, *args, **kwargs)) is not graph.STALE:
                return result
            _LATEST[self] = latest = program(self)
            if latest.run and (result := latest.run(self, *args, **kwargs)) is not graph.STALE:
                return result
        return super().forward(*args, **kwargs)


def _fuses(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The compiler fuses the model's own code, `torch.func` needs it, and decoding waits for the host."""
    if torch.compiler.is_compiling():
        return False
    return not decoding.few(args[0] if args else kwargs.get("hidden_states")) and not _private.transformed()


def switch(model: nn.Module, blocks: Collection[nn.Module]) -> None:
    """Have `blocks`, and no other module of `model`, run fused."""
    inner = {norm for block in blocks for _, norm in norms.find(block) if norm not in blocks}
    for module in model.modules():
        if module in blocks and not isinstance(module, ConvertedBlock | ConvertedNorm):
            classes.become(module, ConvertedBlock)
        elif module in inner and not isinstance(module, ConvertedBlock | ConvertedNorm | norms.DecodingNorm):
            classes.become(module, norms.DecodingNorm)
        if isinstance(module, norms.DecodingNorm):
            module._octavo_fused = module in inner
        if isinstance(module, ConvertedBlock):
            module._octavo_fused = module in blocks
            split.watch(module)


def program(module: nn.Module) -> Program:
    """Return the program for a module as it is now."""
    known = _PROGRAMS.setdefault(classes.original(module), [])
    for each in known:
        if each.check(module) is not graph.STALE:
            return each
    made = _make_apart(module)
    known[:] = [made, *known[: _KEPT - 1]]
    return made


def _make_apart(module: nn.Module) -> Program:
    """A thread of its own keeps the proofs' trials from the caller's autocast, dispatch modes and recompute.

    An executor would refuse the job once the main thread has ended, though the caller's may train on.
    """
    made = Future[Program]()

    def work() -> None:
        try:
            made.set_result(_make(module))
        except BaseException as error:
            made.set_exception(error)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    return made.result()


def _make(module: nn.Module) -> Program:
    reader, title, run = Reader(module), f"{type(module).__name__}.forward", None
    try:
        result = reader.read()
        steps = Graph(reader.nodes, result)
        found = patterns.fuse_all(steps, reader.consult)
    except Unreadable:
        found = []
    if found:
        *nodes, end = steps.nodes
        run = graph.function(title, reader.parameters, nodes, end.args[0], reader.guards)
        own = classes.own_forward(type(module))
        run.__defaults__, run.__kwdefaults__ = own.__defaults__, own.__kwdefaults__
    paths = {child: name for name, child in module.named_modules()}
    if not all(layer.value in paths for each in found for layer in each.layers):
        run, found = None, []
    return Program(
        run,
        graph.function(title, {"self": reader.root}, [], None, reader.guards),
        [each._replace(layers=tuple(paths[layers.base(layer.value)] for layer in each.layers)) for each in found],
        [paths[child] for child in reader.covered if found and child in paths],
    )


def find_blocks(model: nn.Module) -> Iterator[Block]:
    """Yield the outermost modules of transformers models that have parts to fuse."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    theirs: set[nn.Module] = set()
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, base) or classes.original(module).__module__.startswith("transformers."):
            theirs.update(() if module in theirs else module.modules())
        # A block has a norm, and so a parameter of one axis.
        if module not in theirs or module in covered or not any(p.ndim == 1 for p in module.parameters()):
            continue
        # Backward holds a norm's input, which a block that could not be read may write. A model's last is safe.
        if not any(module.children()) and not isinstance(model.get_submodule(name.rpartition(".")[0]), base):
            continue
        if "forward" not in vars(module) and (made := program(module)).found:
            covered.update(map(module.get_submodule, made.covered))
            yield name, module, made.found
