"""What one device checks. Most of it is the benchmarks' cases, at sizes that cut the last tiles."""

import copy
import os
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch

import octavo.torch as ot
from octavo.cli.bench import accuracy, case, gemm, grouped, layer, linear, moe, op, ops, quantize
from octavo.cli.bench.case import Case, Contender
from octavo.cli.bench.suites import label
from octavo.formats import FORMATS
from octavo.torch import backends

BF16 = "none"
# The row that imports transformers. Outside the default recipe, it has only kernels that other rows have.
CONVERTED = "converted model"
_OPS = ("rms-norm", "swiglu", "rope-qkv", "softmax-causal", "route", "permute", "unpermute", "dropout", "adamw")
# The share of a layer's limits against fp32 by which a backend may differ from the reference. In experts, a sum in
# another order flips some roundings of the next operand.
_LINEAR_SHARE, _EXPERTS_SHARE = 0.1, 0.3


class Row(NamedTuple):
    """One thing to check. `make(recipe)` builds it, for those of `recipes` that are asked for, or else for all."""

    name: str
    make: Callable[[str], Contender]
    recipes: Container[str] | None = None

    def among(self, recipes: Iterable[str]) -> list[str]:
        return [name for name in recipes if self.recipes is None or name in self.recipes]


def sizes() -> tuple[int, int]:
    """Return the tokens and the width: enough to fill a GPU, or for a CPU, to have several blocks."""
    return (8200, 4096) if torch.cuda.is_available() else (136, 256)


def gemms() -> Iterator[Row]:
    tokens, width = sizes()

    def quantizer(task: str, name: str) -> Contender:
        found = quantize.case(task, tokens, width, formats=[] if name == BF16 else [name])
        return found.contenders["copy"]() if name == BF16 else found.asked[f"octavo-{name}"]()

    for task in ("rows", "columns"):
        yield Row(f"quantize {task}", partial(quantizer, task), (BF16, *FORMATS))
    yield Row("gemm", _of(gemm.case, tokens, width, width))
    for task in ("forward", "wgrad"):
        yield Row(f"grouped {task}", _of(grouped.case, task, 8, tokens // 4, width // 2, width // 2))


def layers() -> Iterator[Row]:
    tokens, width = sizes()
    dense = _of(partial(linear.case, bias=True), tokens, width, width)
    yield Row("Linear", partial(_beside_reference, dense, _LINEAR_SHARE))
    experts = _of(moe.case, tokens, width // 2, max(width // 4, 128), 8, 2)
    yield Row("Experts", partial(_beside_reference, experts, _EXPERTS_SHARE))
    yield Row("TransformerLayer", _of(layer.case, 4, tokens // 8, width, width // 128, 2, 128, width, 1, 1))
    if find_spec("transformers"):
        yield Row(CONVERTED, _converted)


def fused_ops() -> Iterator[Row]:
    tokens, width = sizes()
    builders = {name: build for family in ops.families().values() for name, build in family.items()}

    def both_ways(name: str, _: str) -> Contender:
        cases = [op.case(task, builders[name](tokens, width), tokens, width) for task in ("forward", "backward")]
        parts = [each.contenders["octavo"]() for each in cases if each is not None]
        return Contender(
            lambda: [part.run() for part in parts],
            lambda: {"error": max(part.check()["error"] for part in parts)},
        )

    return (Row(name, partial(both_ways, name), (BF16,)) for name in _OPS)


TABLES: dict[str, Callable[[], Iterable[Row]]] = {"gemms": gemms, "layers": layers, "ops": fused_ops}


def model_classes() -> tuple[Any, Any]:
    """Return what builds the converted model and its configuration. The import takes seconds."""
    from transformers import AutoModelForCausalLM, Qwen3ForCausalLM

    return AutoModelForCausalLM, Qwen3ForCausalLM.config_class


def _of(build: Callable[..., Case], *arguments: Any) -> Callable[[str], Contender]:
    return lambda name: build(*arguments, recipes=[name]).asked[label(name)]()


def _beside_reference(make: Callable[[str], Contender], share: float, name: str) -> Contender:
    """Also hold a layer to the reference backend, since quantisation's own error can hide a kernel's."""

    def first_step() -> Any:
        torch.manual_seed(0)  # The same data, and the same stochastic rounding.
        return make(name).run()

    def check() -> dict[str, float]:
        if backends.explain(name, case.device())[0] != "reference":
            got = first_step()
            with mock.patch.dict(os.environ, OCTAVO_BACKEND="reference"):
                want = first_step()
            limit, row_limit = accuracy.LAYER_LIMITS[case.coarsest(name)]
            limit = max(share * limit, accuracy.LAYER_LIMITS["bf16"][0] / 3)
            for index, (a, b) in enumerate(zip(got, want, strict=True)):
                what = f"result {index}, beside the reference's,"
                accuracy.compare(what, a.float(), b.float(), limit=limit, row_limit=row_limit)
        return contender.check()

    contender = make(name)
    return replace(contender, check=check)


def _converted(name: str) -> Contender:
    """A step of a Qwen3 of one block, which `convert` fuses, and its loss. In BF16 the model is left as it is."""
    (builder, configure), (tokens, width) = model_classes(), sizes()
    widths = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), width)
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 2}
    config = configure(num_hidden_layers=1, initializer_range=width**-0.5, **widths, **heads)
    with case.device():
        model = builder.from_config(config, dtype=torch.bfloat16).train()
        x, labels = case.normal(4, tokens // 8, width).requires_grad_(), torch.randint(width, (4, tokens // 8))
    plain, matrices = copy.deepcopy(model), [k for k, _ in model.named_parameters() if k.endswith("proj.weight")]
    if name != BF16:
        ot.convert(model, name, lambda path, _: path != "lm_head")

    def loss(model: Any, x: torch.Tensor) -> Any:
        return model(inputs_embeds=x, labels=labels, use_cache=False).loss

    def want() -> dict[str, torch.Tensor]:
        y = loss(plain.float(), whole := x.detach().float().requires_grad_())
        gradients = torch.autograd.grad(y, [whole, *map(plain.get_parameter, matrices)])
        return dict(zip(["the loss", "dx", *(f"d {key}" for key in matrices)], [y.detach(), *gradients], strict=True))

    leaves, dy = [x, *map(model.get_parameter, matrices)], torch.ones((), device=x.device)
    return case.layer(partial(loss, model, x), leaves, dy, want, name, accuracy.BLOCK_DEPTH)
