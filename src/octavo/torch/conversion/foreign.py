"""Experts with a calling convention of their own, known by where they are defined and by a trial."""

import copy
import functools
import os
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor, nn

from octavo.recipes import Recipe
from octavo.torch import _private
from octavo.torch.conversion import classes, gates
from octavo.torch.nn import decoding
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.moe import is_fused
from octavo.torch.nn.patches import describe_recipe
from octavo.torch.ops.dense.api import grouped_linear, linear
from octavo.torch.ops.linear.options import resolve
from octavo.torch.ops.moe.api import moe
from octavo.torch.ops.moe.gates import Activation, as_halves

_LLAMA4 = "transformers.models.llama4.modeling_llama4.Llama4"
_ROWS, _WIDTH, _COUNT = 8, 8, 4


class Foreign(QuantizedModule):
    """What such a class is combined with. Packing, export and inspection pass it over.

    Most are handed pieces of their weights, for which they can keep neither a copy nor a history of scales.
    """

    _STATES: ClassVar[Mapping[str, str]] = {}
    fast_decoding = True

    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        """Return a small module that is or holds one of `theirs`, and what it takes after x [_ROWS, _WIDTH]."""
        raise NotImplementedError

    def _settings(self, x: Tensor) -> dict[str, Any]:
        recipe = None if decoding.applies(self, x) else resolve(self.recipe)
        if isinstance(recipe, Recipe) and recipe.delayed and not self._STATES:
            recipe = recipe.replace(delayed=None)
        return {"recipe": recipe, "main_grad": self.main_grad, "defer": self.defer}

    def _activation(self) -> Activation:
        return gates.function(self.act_fn, 1) or self._gate

    def _gate(self: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up

    def _weights_to_cache(self) -> dict[str, Tensor]:
        return {}

    def extra_repr(self) -> str:
        return describe_recipe(self)


class TitanExperts(Foreign):
    """torchtitan's experts take each product through one method, which they leave for converters to replace."""

    def _grouped_mm(self, *, A: Tensor, B_t: Tensor, offs: Tensor) -> Tensor:
        sizes = torch.diff(offs, prepend=offs.new_zeros(1))
        return grouped_linear(A, B_t.mT, sizes, recipe=self.recipe, main_grad=self.main_grad, defer=self.defer)


class JetExperts(Foreign):
    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        return theirs(_COUNT, _WIDTH, _WIDTH), ([3, 0, 4, 1],)

    def forward(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        sizes = torch.tensor(expert_size, device=inputs.device)
        return grouped_linear(inputs, self.weight, sizes, **self._settings(inputs))


class AriaExperts(Foreign):
    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        return theirs(_WIDTH, _WIDTH, _COUNT), (torch.tensor([3, 0, 4, 1]),)

    def forward(self: Any, input: Tensor, tokens_per_expert: Tensor) -> Tensor:
        sizes = tokens_per_expert.to(input.device)
        return grouped_linear(input, self.weight.mT, sizes, **self._settings(input)).to(input.dtype)


class DbrxExpert(Foreign):
    """DBRX calls this for each expert, with that one's weights."""

    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        config = SimpleNamespace(hidden_size=_WIDTH, ffn_hidden_size=_WIDTH, moe_num_experts=1, ffn_act_fn={})
        return theirs(config), torch.randn(3, _WIDTH, _WIDTH, dtype=torch.float32).unbind()

    def forward(self: Any, x: Tensor, expert_w1: Tensor, expert_v1: Tensor, expert_w2: Tensor) -> Tensor:
        project: Any = functools.partial(linear, **self._settings(x))
        return project(self.activation_fn(project(x, expert_w1)) * project(x, expert_v1), expert_w2.mT)


class LongcatExperts(Foreign):
    """Experts past the last of `down_proj` return their input."""

    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        sizes = {"hidden_size": _WIDTH, "expert_ffn_hidden_size": _WIDTH, "n_routed_experts": 2, "zero_expert_num": 2}
        weights, ids = torch.rand(_ROWS, _COUNT, dtype=torch.float32).topk(2)
        return theirs(SimpleNamespace(hidden_act="silu", **sizes)), (ids, weights)

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, count = hidden_states, len(self.down_proj)
        passing, stacks = top_k_index >= count, (self.gate_up_proj[:count], self.down_proj)
        ids = top_k_index.masked_fill(passing, -1)
        y = moe(x, ids, top_k_weights, *stacks, activation=self._activation(), **self._settings(x))
        return (y + x * (top_k_weights * passing).sum(-1, keepdim=True)).to(x.dtype)


class Llama4Experts(Foreign):
    _STATES: ClassVar[Mapping[str, str]] = {"gate_up_scaling": "gate_up_proj", "down_scaling": "down_proj"}
    gate_up_proj: Tensor
    down_proj: Tensor

    @staticmethod
    def sample(theirs: Any) -> tuple[nn.Module, tuple[Any, ...]]:
        sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_local_experts": _COUNT}
        config = SimpleNamespace(hidden_act="silu", num_experts_per_tok=2, **sizes)
        return sys.modules[theirs.__module__].Llama4TextMoe(config), ()

    def forward(self, hidden_states: Tensor, ids: Tensor | None = None) -> Tensor:
        """Without an expert for each row in `ids`, the rows are in as many equal runs as there are experts."""
        count, hidden, _ = self.gate_up_proj.shape
        x = hidden_states.reshape(-1, hidden)
        if ids is None:
            ids = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)
        options, states = self._settings(x), (self._state("gate_up_scaling"), self._state("down_scaling"))
        if options["recipe"] is not None:
            options["quantized_gate_up"], options["quantized_down"] = map(self._copy_of, self._STATES.values())
            options["state"] = None if states[0] is None else states
        stacks = self.gate_up_proj.mT, self.down_proj.mT
        return moe(x, ids.view(-1, 1), x.new_ones(len(x), 1), *stacks, activation=self._activation(), **options)

    def _weights_to_cache(self) -> dict[str, Tensor]:
        gate_up = self.gate_up_proj.detach().mT
        if is_fused(self, self._activation(), False):
            gate_up = as_halves(gate_up, False)
        return {"gate_up_proj": gate_up, "down_proj": self.down_proj.detach().mT}


class Llama4Block(nn.Module):
    """Llama 4 gives every token to every expert, times a score that is zero for most. This leaves those rows out."""

    experts: Any
    router: Any
    shared_expert: nn.Module

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        experts, router = self.experts, self.router
        usual = isinstance(experts, Llama4Experts) and _defines(router, "forward", f"{_LLAMA4}Router")
        if not (usual and _is_untouched(experts) and _is_untouched(router)):
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = router(x)
        scores, ids = scores.topk(router.top_k)
        rows = x[:, None] * scores[..., None]
        routed = experts(rows, ids).view(rows.shape).sum(1)
        shared = self.shared_expert(x)
        return shared + routed.to(shared.dtype), logits


_FORWARDS: dict[str, type[Foreign]] = {
    f"{_LLAMA4}TextExperts.forward": Llama4Experts,
    "transformers.models.aria.modeling_aria.AriaGroupedExpertsGemm.forward": AriaExperts,
    "transformers.models.dbrx.modeling_dbrx.DbrxExpertGLU.forward": DbrxExpert,
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts.forward": JetExperts,
    "transformers.models.longcat_flash.modeling_longcat_flash.LongcatFlashExperts.forward": LongcatExperts,
}


def class_for(module: nn.Module) -> type[Foreign] | None:
    """Return what `module` is, or would be, combined with."""
    if isinstance(module, Foreign):
        return next(kind for kind in Foreign.__subclasses__() if isinstance(module, kind))
    if _defines(module, "_grouped_mm", "torchtitan.models.common.moe.GroupedExperts"):
        return TitanExperts
    ours: Any = _FORWARDS.get(classes.origin(type(module), "forward"))
    return ours if ours and weight_names(module) and _is_as_known(ours, type(module).forward) else None


def weight_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, weight in module.named_parameters(recurse=False) if weight.ndim > 1)


def route(model: nn.Module) -> None:
    """Have the blocks around Llama 4's converted experts give them only their own tokens."""
    for block in model.modules():
        if _defines(block, "forward", f"{_LLAMA4}TextMoe") and isinstance(block.experts, Llama4Experts):
            classes.become(block, Llama4Block)


def _defines(module: nn.Module, method: str, owner: str) -> bool:
    return hasattr(type(module), method) and classes.origin(type(module), method) == f"{owner}.{method}"


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and all(map(classes.is_watch, _private.all_hooks(module)))


@functools.cache
def _is_as_known(ours: type[Foreign], forward: Any) -> bool:
    """Try a small module both ways, since another release of transformers may compute something else."""
    theirs = getattr(sys.modules[forward.__module__], forward.__qualname__.removesuffix(".forward"))
    # A forced backend of a GPU would refuse the trial.
    backend = mock.patch.dict(os.environ, OCTAVO_BACKEND="reference")
    with backend, torch.random.fork_rng(()), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            torch.default_generator.manual_seed(0)
            (plain, others), x = ours.sample(theirs), torch.randn(_ROWS, _WIDTH, dtype=torch.float32)
            for parameter in plain.float().parameters():
                parameter.normal_(std=0.5)
            changed = copy.deepcopy(plain)
            layer: Any = next(each for each in changed.modules() if isinstance(each, theirs))
            classes.become(layer, ours)
            layer.recipe = None
            want, got = plain(x, *others), changed(x, *others)
            route(changed)
            torch.testing.assert_close((got, changed(x, *others)), (want, want), rtol=1e-3, atol=1e-3)
        except (AssertionError, AttributeError, TypeError, ValueError, RuntimeError):
            return False
    return True
