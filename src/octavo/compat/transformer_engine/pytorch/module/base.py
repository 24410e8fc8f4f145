"""What the modules share: how parameters are made, `_extra_state`, and the call of a linear layer under autocast."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import octavo
import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.common.recipe import CustomRecipe, Variant
from octavo.compat.transformer_engine.pytorch import held, quantization
from octavo.compat.transformer_engine.pytorch.custom_recipes.adapter import Adapter
from octavo.compat.transformer_engine.pytorch.custom_recipes.variant import VariantQuantizer
from octavo.compat.transformer_engine.pytorch.module import extra_state, parallel, weights
from octavo.compat.transformer_engine.pytorch.quantized_tensor import QuantizedTensor, plain
from octavo.torch import recompute

Init = Callable[[Tensor], Any]
Device = torch.device | str | None
_NORMAL = functools.partial(nn.init.normal_, std=0.023)


class Gemm(NamedTuple):
    """One of a module's GEMMs: its parameters, its groups, and how a `CustomRecipe`'s factory knows it."""

    weights: list[Tensor]
    groups: int = 1
    module_type: str = "linear"
    suffix: str = ""


def place(device: Device) -> torch.device:
    device = torch.device("cuda" if device is None else device)
    return torch.device("cpu") if device.type == "cuda" and not torch.cuda.is_available() else device


def child_name(parent: str | None, child: str) -> str | None:
    return None if parent is None else f"{parent}.{child}"


class Module(nn.Module):
    """A module with TransformerEngine's `_extra_state` key. Without a GPU, "cuda" means the CPU."""

    def __init__(self, device: Device, dtype: torch.dtype | None, name: str | None = None) -> None:
        super().__init__()
        self._made: dict[str, Any] = {"device": place(device), "dtype": dtype}
        self.name = name
        self._inits: dict[str, Init] = {}
        self._marks: dict[str, dict[str, Any]] = {}
        # A plain dict, so that the states add no keys. A slot is a GEMM's place in the module.
        self._states: dict[int, ot.DelayedState] = {}
        self._recipes: recompute.Notes[quantization.Setting] = recompute.Notes(1024)

    def _setting(self) -> quantization.Setting:
        setting = quantization.current()
        if torch.compiler.is_compiling():
            return setting or quantization.Setting()
        if recompute.running():
            # PyTorch's own checkpoint recomputes after the block has ended, or inside another.
            first = None if quantization.entered_in_backward() else self._recipes.read()
            return first or setting or quantization.Setting()
        setting = setting or quantization.Setting()
        if recompute.possible():
            self._recipes.write(setting)
        return setting

    def _parameter(self, name: str, shape: tuple[int, ...], init: Init | None, **marks: Any) -> None:
        """`marks` become the parameter's attributes, from which a trainer learns how to reduce its gradient."""
        self.register_parameter(name, nn.Parameter(torch.empty(shape, **self._made)))
        self._inits[name], self._marks[name] = init or _NORMAL, marks
        self._reset(name)

    def _reset(self, name: str) -> None:
        with torch.no_grad():
            self._initialize(name)
        vars(getattr(self, name)).update(self._marks[name])

    def _initialize(self, name: str) -> None:
        self._inits[name](getattr(self, name))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters again. Those on the meta device first go to the GPU."""
        if defer_init:
            return
        if any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            self.to_empty(device=place(None), recurse=False)
        for name in self._inits:
            self._reset(name)

    def get_extra_state(self) -> Tensor:
        return extra_state.encode(self._states)

    def set_extra_state(self, state: Any) -> None:
        self._states = extra_state.decode(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Let a checkpoint lack `_extra_state`, as those of `torch.nn` do."""
        mine = any(prefix + name in state_dict for name in self._inits)
        state_dict.setdefault(prefix + "_extra_state", None if mine else self.get_extra_state())
        super()._load_from_state_dict(state_dict, prefix, *others)


class GemmModule(Module):
    """A module whose GEMMs follow the autocast block around its call. `arguments` are those of its constructor."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        check(arguments)
        super().__init__(arguments["device"], arguments["params_dtype"], arguments["name"])
        self.fuse_wgrad_accumulation: bool = arguments["fuse_wgrad_accumulation"]
        self.parallel_mode: str | None = arguments.get("parallel_mode")
        one_of("parallel_mode", self.parallel_mode, None, "column", "row")
        self.tp_group = arguments["tp_group"]
        self.tp_size: int = arguments["tp_size"] if self.tp_group is None else self.tp_group.size()
        self.sequence_parallel: bool = arguments["sequence_parallel"] and self.tp_size > 1
        self.get_rng_state_tracker = arguments["get_rng_state_tracker"]
        self.rng_tracker_name: str | None = arguments.get("rng_tracker_name")
        self.ub_name, self.save_original_input = arguments.get("ub_name"), arguments.get("save_original_input", False)
        if self.sequence_parallel and arguments.get("return_layernorm_output_gathered"):
            refuse("return_layernorm_output_gathered", "tokens travel quantised, so gather the norm's output yourself")
        self._queue = ot.DeferredGradients() if arguments["delay_wgrad_compute"] else None
        self._after_wgrad: list[Callable[[], Any]] = []
        self._adapters: dict[int, Adapter] = {}
        self._cache, self._holding = weights.Cache(), held.current()
        self._weight_names: set[str] = set()
        self.primary_weights_in_fp8 = self._holding is not None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(f"tp_group must have the tp_size = {self.tp_size} ranks, got {tp_group.size()}")
        self.tp_group = tp_group

    def _group(self) -> Any:
        if self.tp_group is None:
            raise ValueError(f"tp_size={self.tp_size} needs a tp_group; give one, or call set_tensor_parallel_group")
        return self.tp_group

    def _shard(self, name: str, size: int, split: bool) -> int:
        """Return this rank's share of a width."""
        if split and size % self.tp_size:
            raise ValueError(f"tp_size = {self.tp_size} must divide {name}, got {size}")
        return size // self.tp_size if split else size

    def _weight(self, name: str, shape: tuple[int, ...], init: Init | None, mode: str | None) -> None:
        if self._holding is not None and len(shape) > 2:
            refuse("single_grouped_weight under quantized_model_init", "keep a weight for each group")
        # With no mode, a trainer may still have split it, as Megatron does experts. It cannot have if all ranks draw
        # the same values, and marking it would count it once for each rank in the gradient's norm.
        whole = mode is None and self.rng_tracker_name == "data-parallel-rng"
        marks = _split(int(mode == "row")) | {"tensor_model_parallel": not whole}
        self._weight_names.add(name)
        self._parameter(name, shape, init, **marks, skip_backward_post_hook=self._queue is not None)

    def _bias(self, name: str, shape: tuple[int, ...], wanted: bool, mode: str | None) -> None:
        if not wanted:
            # Never on the meta device, since no checkpoint would bring it off.
            device = place(None) if self._made["device"].type == "meta" else self._made["device"]
            self.register_buffer(name, torch.empty(0, dtype=self._made["dtype"], device=device), persistent=False)
            return
        marks = _split(0) if mode == "column" else {"sequence_parallel": self.sequence_parallel} if mode else {}
        self._parameter(name, shape, nn.init.zeros_, **marks)

    def _initialize(self, name: str) -> None:
        """Each rank draws its own part of a weight from the tracker. An initialiser may go by a matrix's shape."""
        if name not in self._weight_names:
            super()._initialize(name)
            return
        weight, tracker = getattr(self, name), self.get_rng_state_tracker
        values = plain(weight)
        with contextlib.nullcontext() if tracker is None else tracker().fork(*filter(None, [self.rng_tracker_name])):
            for matrix in values.detach() if values.ndim == 3 else [values]:
                self._inits[name](matrix)
        if values is not weight:
            weight.copy_(values)
        elif self._holding is not None and not weight.is_meta:
            setattr(self, name, self._holding.parameter(weight))

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Have `backward_dw` call `hook` once the gradients are there."""
        self._after_wgrad.append(hook)

    def backward_dw(self) -> None:
        """Compute the weight gradients of the oldest backward that `delay_wgrad_compute` has held back."""
        if self._queue:
            self._queue.run(sum(any(w.requires_grad for w in gemm.weights) for gemm in self._gemms().values()))
            for hook in self._after_wgrad:
                hook()

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Make the state that the recipe of the autocast block needs, if it needs any."""
        recipe = (quantization.current() or quantization.Setting()).recipe
        if isinstance(recipe, octavo.Recipe) and recipe.delayed is not None:
            for slot, gemm in self._gemms().items():
                self._state(slot, recipe, gemm.groups, gemm.weights[0].device)

    def get_extra_state(self) -> Tensor:
        """Under delayed scaling it has its final size before any step, as torch.distributed.checkpoint needs."""
        self.init_fp8_metadata()
        return super().get_extra_state()

    @property
    def _sinks(self) -> bool:
        """Whether the weights' gradients bypass autograd."""
        return self.fuse_wgrad_accumulation or self._queue is not None

    def _gemms(self) -> dict[int, Gemm]:
        """Return the GEMMs by slot."""
        raise NotImplementedError

    def _add_norm(self, size: int, normalization: str, eps: float, zero_centered_gamma: bool) -> None:
        one_of("normalization", normalization, "LayerNorm", "RMSNorm")
        self.normalization, self.eps, self.zero_centered_gamma = normalization, eps, zero_centered_gamma
        init, marks = nn.init.zeros_ if zero_centered_gamma else nn.init.ones_, self.sequence_parallel
        self._parameter("layer_norm_weight", (size,), init, sequence_parallel=marks)
        if normalization == "LayerNorm":
            self._parameter("layer_norm_bias", (size,), nn.init.zeros_, sequence_parallel=marks)
        else:
            self.register_parameter("layer_norm_bias", None)

    def _norm(self, x: Tensor) -> Any:
        options: dict[str, Any] = {"eps": self.eps, "zero_centered": self.zero_centered_gamma}
        weight, bias = getattr(self, "layer_norm_weight"), getattr(self, "layer_norm_bias")  # noqa: B009
        x = plain(x)
        return ot.rms_norm(x, weight, **options) if bias is None else ot.layer_norm(x, weight, bias, **options)

    def _linear(self, slot: int, x: Tensor, weight: Tensor, bias: Any, first: bool | None, mode: str | None) -> Tensor:
        """A dense GEMM, which with a `mode` is split over the ranks. `first` is a call's `is_first_microbatch`."""
        x, options = plain(x), self._options(slot, 1, weight.device)
        weight, ready = self._operands(slot, [weight], False, options["recipe"], first)
        if mode is None or self.tp_size == 1:
            return ot.linear(x, weight, bias, quantized_weight=ready, **options)
        return parallel.linear(x, weight, bias, ready, self._group(), mode, self.sequence_parallel, **options)

    def _operands(
        self, slot: int, members: list[Tensor], listed: bool, recipe: Any, first: bool | None
    ) -> tuple[Tensor, ot.Quantized | None]:
        """Return the weight to give a layer, which if `listed` is the stack of `members`, and any ready copy."""
        cached = first is not None and recipe is not None and not weights.traced(members[0])
        if not (self._sinks or cached or isinstance(members[0], QuantizedTensor)):
            return torch.stack(members) if listed else members[0], None
        fused = self.fuse_wgrad_accumulation
        return weights.operands(self._cache, slot, members, listed, recipe, first, fused, self._sinks)

    def _options(self, slot: int, groups: int, device: torch.device) -> dict[str, Any]:
        """Return the keywords of `octavo.torch.linear`."""
        recipe: Any = self._setting().recipe
        state = None
        if isinstance(recipe, CustomRecipe):
            if slot not in self._adapters or self._adapters[slot].factory is not recipe.qfactory:
                gemm = self._gemms()[slot]
                name = ".".join(filter(None, (self.name, gemm.suffix)))
                self._adapters[slot] = Adapter(recipe.qfactory, gemm.module_type, name)
            recipe = self._adapters[slot].recipe
        if isinstance(recipe, Variant):
            recipe = VariantQuantizer(recipe)
        if isinstance(recipe, octavo.Recipe) and recipe.delayed is not None:
            state = self._state(slot, recipe, groups, device)
        return {"recipe": recipe, "state": state, "main_grad": self.fuse_wgrad_accumulation, "defer": self._queue}

    def _state(self, slot: int, recipe: Any, groups: int, device: torch.device) -> ot.DelayedState:
        state = self._states.get(slot)
        if (
            state is None
            or state.factors.device != device
            or state.history.shape[1:] != (groups, recipe.delayed.history)
        ):
            state = self._states[slot] = _fitted(state, recipe, groups, device)
        return state


TransformerEngineBaseModule = GemmModule


@torch.compiler.disable(reason="the first call under delayed scaling makes the module's state; run it eagerly once")
def _fitted(state: ot.DelayedState | None, recipe: Any, groups: int, device: torch.device) -> ot.DelayedState:
    # A checkpoint from another number of expert-parallel ranks has the scales of other experts.
    state = state if state is None or state.history.shape[1] == groups else None
    with torch.inference_mode(False):
        state = (state or ot.DelayedState(recipe, groups, device)).to(device)
        state.resize(recipe.delayed.history)
    return state


def _split(dim: int) -> dict[str, Any]:
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """Return a tensor to give autograd in place of a gradient that went to `main_grad`."""
    return (torch.zeros if zero else torch.empty)(tuple(shape), dtype=dtype, device=place(None))


def results(y: Tensor, bias: Tensor | None, normed: Tensor | None = None) -> Any:
    """Return y, then whichever of the others there are, as TransformerEngine's modules do."""
    extras = [part for part in (None if bias is None else bias.to(y.dtype), normed) if part is not None]
    return (y, *extras) if extras else y
