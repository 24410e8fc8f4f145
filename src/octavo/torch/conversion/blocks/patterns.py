"""The parts of a decoder block, as they show in a graph."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch

from octavo.torch.conversion.blocks import children, operations, parts, proofs
from octavo.torch.conversion.blocks.graph import Method, Node, Star
from octavo.torch.conversion.blocks.proofs import Consult, Turn
from octavo.torch.conversion.blocks.rewriting import Graph

# What a layer's result is cut into if the model's heads are not seen.
_USUAL_HEAD = 128


class Found(NamedTuple):
    """A part that was fused.

    Attributes:
        layers: its linear layers, which have to share a recipe.
        joined: how many of them, from the first, are one GEMM.
    """

    description: str
    layers: tuple[Any, ...] = ()
    joined: int = 0

    @property
    def is_output(self) -> bool:
        """Whether it is attention's output layer."""
        return bool(self.layers) and not self.joined


def fuse_all(graph: Graph, consult: Consult) -> list[Found]:
    """Fuse every part that can be proved, and return them."""
    found = []
    # Taken first, since a view that a part gives is no longer seen to be one.
    views = {node: size for node in graph.nodes if (size := _last_size(node, consult))}
    for pattern, role in (
        (_attention_input, children.Norm),
        (_attention_output, children.Linear),
        (_feed_forward, children.Linear),
    ):
        for node in list(graph.nodes):
            if isinstance(node.role, role) and node in graph.users and (each := pattern(graph, node, consult)):
                found.append(each)
    found += _turns(graph, {node: size for node, size in views.items() if node in graph.users}, consult)
    for node in list(graph.nodes):
        if isinstance(node.role, children.Norm):
            found += _norm(graph, node)
    # A layer gains too little alone for its module to be run in another way.
    return found if any(each.joined or not each.layers for each in found) else []


def _attention_input(graph: Graph, norm: Node, consult: Consult) -> Found | None:
    """A norm that three linear layers read, with as much as is proved of what becomes of their results."""
    x, layers = norm.args[1], sorted(graph.users[norm], key=graph.nodes.index)
    if len(layers) != 3 or not all(isinstance(layer.role, children.Linear) for layer in layers):
        return None
    heads = {layer: split for layer in layers if (split := _heads(graph, layer, x, consult))}
    sizes = [size for _, size in heads.values()] or [_USUAL_HEAD]
    head_dim = math.gcd(*sizes, *(layer.role.outputs for layer in layers))
    views = {layer: view for layer, (view, size) in heads.items() if size == head_dim}
    turns = {layer: turn for layer, view in views.items() if (turn := _turn(graph, view, head_dim, consult))}
    orders = [order for order in itertools.permutations(layers) if order[1].role == order[2].role]
    paired = [(q, k, v) for q, k, v in orders if q in turns and k in turns and _alike(turns[q], turns[k])]
    for order, count in [*((order, 2) for order in paired[:1]), *((order, 0) for order in orders[:1])]:
        turned = [turns[layer] for layer in order[:count]]
        outputs, finishes = [turn.result for turn in turned], [_finish(turn) for turn in turned]
        for layer in order[count:]:
            outputs.append(views.get(layer, layer))
            # q, k and v may be columns of one result.
            strict = _is_viewed(graph, outputs[-1])
            finishes.append(parts.flat if layer not in views else torch.Tensor.contiguous if strict else None)
        modules = tuple(layer.args[0] for layer in order)
        operands = x, _norm_of(norm), head_dim, *_turning(turned)
        if graph.fuse(parts.attention_input, operands, [x], [*outputs, x], [*finishes, None], modules):
            return Found(" + ".join(["norm", "q, k, v", *_steps(turned)]), modules, 3)
    return None


def _heads(graph: Graph, layer: Node, x: Node, consult: Consult) -> tuple[Node, int] | None:
    """Return the view as heads that alone reads a layer's result, and their size."""
    view, *others = graph.users[layer]
    head_dim = None if others else _last_size(view, consult)
    return (view, head_dim) if head_dim and proofs.splits_heads(view, layer, x, head_dim, consult) else None


def _last_size(view: Node, consult: Consult) -> int | None:
    if view.target not in (Method("view"), Method("reshape")) or len(view.args) < 2:
        return None
    size = view.args[-1].value if isinstance(view.args[-1], Star) else view.args[-1]
    if isinstance(size, Node) and size.target is operations.as_tuple:
        size = size.args
    size = size[-1] if type(size) is tuple and size else size
    size = consult(size) if isinstance(size, Node) and type(size.value) is int else size
    return size if type(size) is int and size > 0 else None


def _turn(graph: Graph, heads: Node, head_dim: int, consult: Consult) -> Turn | None:
    """Return the longest `Turn` of some heads, if it does anything."""
    later = graph.after([heads], lambda node: proofs.is_provable(node) or isinstance(node.role, children.Norm))
    turn = next(filter(None, (proofs.turn(heads, node, head_dim, consult) for node in reversed(later[1:]))), None)
    return turn if turn and (turn.norm or turn.tables) and not _is_viewed(graph, turn.result) else None


def _is_viewed(graph: Graph, node: Node) -> bool:
    """Whether the model counts on a result's strides."""
    return any(each.target == Method("view") for each in graph.aliases(node)[1:])


def _alike(q: Turn, k: Turn) -> bool:
    return (q.norm is None, q.tables, q.sizes) == (k.norm is None, k.tables, k.sizes)


def _finish(turn: Turn) -> parts.Finish:
    return parts.transposed if turn.transposed else None


def _turning(turns: list[Turn]) -> tuple[Any, Any]:
    norms = tuple(_norm_of(turn.norm) for turn in turns if turn.norm)
    return norms, (*turns[0].tables, turns[0].sizes) if turns and turns[0].tables else None


def _steps(turns: list[Turn]) -> list[str]:
    return [name for turn in turns[:1] for name, on in (("norms of q and k", turn.norm), ("RoPE", turn.tables)) if on]


def _norm_of(norm: Node) -> tuple[Node, children.Norm]:
    return norm.args[0], norm.role


def _turns(graph: Graph, sizes: dict[Node, int], consult: Consult) -> list[Found]:
    """The norms and RoPE of q and k that come from layers which are not joined, such as those with a hook."""
    turns = {node: turn for node, size in sizes.items() if (turn := _turn(graph, node, size, consult))}
    for q, k in itertools.combinations(turns, 2):
        pair = [turns[q], turns[k]]
        if sizes[q] == sizes[k] and _alike(*pair):
            outputs, finishes = [turn.result for turn in pair], [_finish(turn) for turn in pair]
            if graph.fuse(parts.turn_heads, (q, k, *_turning(pair)), [q, k], outputs, finishes):
                return [Found(" + ".join(_steps(pair)))]
    return []


def _attention_output(graph: Graph, layer: Node, consult: Consult) -> Found | None:
    """A layer that reads a reshaped item of an unread call's result, as attention's is, and any sum after it."""
    source = x = layer.args[1]
    while isinstance(source, Node) and source.target in operations.RESHAPES:
        source = source.args[0]
    if source is x or not isinstance(source, Node) or source.target is not operator.getitem:
        return None
    if not isinstance(whole := source.args[0], Node) or (whole.pure and whole.target is not operations.unpack):
        return None
    module = layer.args[0]
    if (total := _sum_after(graph, layer)) is not None:
        (residual,) = (each for each in total.args if each is not layer)
        if graph.fuse(parts.attention_output, (x, residual, True), [x], [total], (), (module,)):
            return Found("output + sum", (module,))
    fused = graph.fuse(parts.attention_output, (x, None, False), [x], [layer], (), (module,))
    return Found("output", (module,)) if fused else None


def _feed_forward(graph: Graph, down: Node, consult: Consult) -> Found | None:
    """A layer that reads a gated activation of layers that read a norm, with the sums before and after."""
    if not (gate := proofs.gate(down.args[1], consult)):
        return None
    activation, layers = gate
    norm = layers[0].args[1]
    if not isinstance(norm.role, children.Norm) or layers[-1].args[1] is not norm:
        return None
    if down.role.outputs != norm.role.width:
        return None
    stream, total = norm.args[1], _sum_after(graph, down)
    modules = tuple(layer.args[0] for layer in (*layers, down))
    adding = [True, False] if total is not None and stream in total.args else [False]
    for terms, add in itertools.product(_terms(stream), adding):
        # With `add` the stream is no result, so nothing else may need it.
        if add and len(terms) == 2 and len(graph.users[stream]) > 2:
            continue
        operands = *(*terms, None)[:2], _norm_of(norm), activation, add
        outputs = [total] if total and add else [down, stream]
        if graph.fuse(parts.feed_forward, operands, terms, outputs, (), modules):
            steps = ["sum"] * (len(terms) - 1) + ["norm", f"{activation} MLP"] + ["sum"] * add
            return Found(" + ".join(steps), modules, len(layers))
    return None


def _norm(graph: Graph, norm: Node) -> list[Found]:
    """A norm alone, with the sum before it, or else with the gradient of the sum that its input goes on to."""
    stream = norm.args[1]
    for terms in _terms(stream):
        worthwhile = len(terms) == 2 or any(user.target is operator.add for user in graph.users[stream])
        if worthwhile and graph.fuse(parts.add_norm, (*(*terms, None)[:2], _norm_of(norm)), terms, [norm, stream]):
            return [Found("sum + norm" if len(terms) == 2 else "norm")]
    if graph.is_written(stream) or graph.is_written(norm):
        norm.target = norm.target.forward
        return []
    return [Found("norm")]


def _is_sum(node: Node) -> bool:
    terms = [each for each in node.args if isinstance(each, Node) and not each.known]
    return node.target is operator.add and len(set(terms)) == 2


def _terms(stream: Node) -> list[list[Node]]:
    """Return what a part may start from: the terms of a sum, or else the value itself."""
    return [list(stream.args), [stream]] if _is_sum(stream) else [[stream]]


def _sum_after(graph: Graph, node: Node) -> Node | None:
    user, *others = graph.users[node]
    return user if not others and _is_sum(user) else None
