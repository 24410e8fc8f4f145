"""Octavo's AdamW and SGD, with the arguments and the state of TransformerEngine's optimisers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch.optimizers import scaled, steps
from octavo.compat.transformer_engine.pytorch.quantized_tensor import QuantizedTensor, plain
from octavo.torch import _private

Group = dict[str, Any]
_MOMENTS = "exp_avg", "exp_avg_sq"


class _Optimizer(torch.optim.Optimizer):
    """Callers such as Megatron read, replace and shard `state`, so it holds TransformerEngine's keys and no others."""

    def __init__(self, params: ParamsT, defaults: Group, set_grad_none: bool | None) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        self._steppers: dict[int, steps.Stepper] = {}

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._options()}
        return super().__getstate__() | options | {"_steppers": {}}

    def _stepper(self, group: int, kind: Any) -> steps.Stepper:
        return self._steppers.setdefault(group, steps.Stepper(kind))

    def _options(self) -> tuple[str, ...]:
        """Return the attributes that a copy needs."""
        return ("set_grad_none",)

    def _dtype(self, param: Tensor, name: str) -> torch.dtype:
        return torch.float32

    def _clears(self, set_to_none: bool | None) -> bool:
        return self.set_grad_none is not False if set_to_none is None else set_to_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self._clears(set_to_none))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in PyTorch, which would round the state to each parameter's dtype."""
        loaded: dict[Tensor, dict[str, Tensor]] = {}

        def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in saved["param_groups"]]
            for ours, theirs in zip(self.param_groups, groups, strict=False):
                if theirs.get("maximize"):
                    refuse("a checkpoint with maximize=True", "load it into octavo.torch.AdamW or SGD")
                if isinstance(theirs.get("step"), Tensor):
                    theirs["step"] = int(theirs["step"])
                for param, index in zip(ours["params"], theirs["params"], strict=False):
                    entries = dict(saved["state"].get(index, {}))
                    # PyTorch's and Octavo's optimisers count the steps for each parameter.
                    if (count := entries.pop("step", None)) is not None:
                        theirs["step"] = max(int(count), theirs.get("step", 0))
                    if entries:
                        loaded[param] = {k: self._fitted(param, k, v) for k, v in entries.items() if v is not None}
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self.state.update(loaded)

        with self.register_load_state_dict_pre_hook(withhold), self.register_load_state_dict_post_hook(install, True):
            super().load_state_dict(state_dict)

    def _fitted(self, param: Tensor, name: str, value: Tensor) -> Tensor:
        dtype = self._dtype(param, name)
        if value.shape != param.shape or value.is_floating_point() == (dtype == torch.int16):
            raise ValueError(
                f"the state {name!r} must be {dtype} with shape {list(param.shape)}, "
                f"got {value.dtype} with shape {list(value.shape)}"
            )
        if dtype in scaled.DTYPES:
            return _stored(name, value.detach().to(param.device), dtype)
        # Megatron loads the state that the optimiser already has, and a copy would double it.
        own = value is self.state.get(param, {}).get(name)
        return value.detach().to(param.device, dtype, copy=not own)

    def _row(self, param: Tensor, grad: Tensor, moments: tuple[str, ...]) -> steps.Row:
        if _quantised(param) and "master_param" not in self.state[param]:
            raise ValueError("a quantised parameter would round its updates away: use FusedAdam(master_weights=True)")
        if getattr(grad, "placements", None) != getattr(param, "placements", None):
            raise ValueError("each gradient must be sharded like its parameter")
        state = {name: _private.local(value) for name, value in self.state[param].items()}
        kept = {name: state[name] for name in moments}
        return steps.Row(_private.local(param), _private.local(grad), kept, state.get("master_param"))


class FusedAdam(_Optimizer):
    """Each group counts its `step`. A parameter's state is its moments, and with `master_weights`, `master_param`.

    Args:
        use_decoupled_grad: reads each parameter's `decoupled_grad`, and not its `grad`.
        exp_avg_dtype, exp_avg_sq_dtype, master_weight_dtype: FP16, and uint8 for E4M3, get one scale for the tensor.
        store_param_remainders: keeps only the 16 bits that a BF16 parameter lacks of its master.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        check({"amsgrad": amsgrad})
        one_of("master_weight_dtype", master_weight_dtype, torch.float32, torch.float16)
        for name, dtype in (("exp_avg_dtype", exp_avg_dtype), ("exp_avg_sq_dtype", exp_avg_sq_dtype)):
            one_of(name, dtype, torch.float32, torch.bfloat16, *scaled.DTYPES)
        if master_weights and store_param_remainders and master_weight_dtype != torch.float32:
            raise ValueError(f"store_param_remainders needs an fp32 master_weight_dtype, got {master_weight_dtype}")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none)
        self.adam_w_mode, self.capturable, self.master_weights = int(adam_w_mode), capturable, master_weights
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.use_decoupled_grad, self.master_weight_dtype = use_decoupled_grad, master_weight_dtype
        self.store_param_remainders = store_param_remainders and master_weights
        # Told so, a GradScaler sets `grad_scale` and `found_inf` around `step`, and does not wait for the device.
        self._step_supports_amp_scaling = capturable
        for group in self.param_groups:
            self._to_device(group, "lr", torch.float32)

    def _options(self) -> tuple[str, ...]:
        switches = "adam_w_mode", "capturable", "master_weights", "use_decoupled_grad", "store_param_remainders"
        dtypes = "exp_avg_dtype", "exp_avg_sq_dtype", "master_weight_dtype"
        return *super()._options(), *switches, *dtypes, "_step_supports_amp_scaling"

    def _to_device(self, group: Group, key: str, dtype: torch.dtype) -> None:
        if self.capturable and group["params"]:
            group[key] = torch.as_tensor(group[key], dtype=dtype, device=group["params"][0].device)

    def _dtype(self, param: Tensor, name: str) -> torch.dtype:
        one_of("each key of the state", name, *_MOMENTS, "master_param")
        if name != "master_param":
            return self.exp_avg_dtype if name == "exp_avg" else self.exp_avg_sq_dtype
        halved = self.store_param_remainders and param.dtype == torch.bfloat16 and not _quantised(param)
        return torch.int16 if halved else self.master_weight_dtype

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Make whichever of the parameter's state it lacks."""
        state = self.state[param]
        for name in (*_MOMENTS, "master_param") if self.master_weights else _MOMENTS:
            if name not in state:
                dtype = self._dtype(param, name)
                values = torch.zeros_like(param, dtype=torch.float32 if dtype in scaled.DTYPES else dtype)
                if name == "master_param" and dtype != torch.int16:
                    _private.local(values).copy_(_private.local(param).detach().float())
                state[name] = _stored(name, values, dtype)

    def state_dict(self) -> dict[str, Any]:
        """Scaled state is given as its values."""
        saved = super().state_dict()
        return saved | {"state": _private.tree_map(plain, saved["state"])}

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """Return this rank's shard in fp32, or a master's remainder as it is."""
        value = _private.local(self.state[param][state_name])
        return value.float() if value.is_floating_point() else value

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        self.initialize_state(param)
        value = _private.local(self.state[param][state_name])
        if unscaled_state.is_floating_point() != value.is_floating_point():
            raise ValueError(f"the state {state_name!r} is {value.dtype}, got {unscaled_state.dtype}")
        value.copy_(unscaled_state)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                if self._clears(set_to_none):
                    param.decoupled_grad = None
                elif getattr(param, "decoupled_grad", None) is not None:
                    param.decoupled_grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for index, group in enumerate(self.param_groups):
            grads = {}
            for param in group["params"]:
                self.initialize_state(param)
                if (grad := getattr(param, "decoupled_grad" if self.use_decoupled_grad else "grad", None)) is not None:
                    grads[param] = grad
            rows = [self._row(param, grad, _MOMENTS) for param, grad in grads.items()]
            if scale is not None and rows:
                # A GradScaler's caller expects the gradients to be left unscaled.
                given = [row.grad for row in rows]
                ot.scale_tensors(given, scale.double().reciprocal().float().to(given[0].device), out=given)
            if group.get("step") is None:
                group["step"] = 0
            self._to_device(group, "step", torch.int32)
            options = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            options["decoupled_weight_decay"] = bool(self.adam_w_mode)
            self._stepper(index, ot.AdamW).adam(rows, group["step"] + 1, group["bias_correction"], found_inf, **options)
            group["step"] += 1 if found_inf is None else found_inf.eq(0).int().view(())
            torch.autograd.graph.increment_version(list(grads))
        return loss


class FusedSGD(_Optimizer):
    """`torch.optim.SGD`, with an fp32 `momentum_buffer`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        check({"wd_after_momentum": wd_after_momentum})
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, set_grad_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for index, group in enumerate(self.param_groups):
            params = [param for param in group["params"] if param.grad is not None]
            moments = ("momentum_buffer",) if group["momentum"] else ()
            # A buffer's first step is not dampened.
            rows: list[list[steps.Row]] = [[], []]
            for param in params:
                begun = "momentum_buffer" in self.state[param]
                if not begun:
                    self.state[param]["momentum_buffer"] = torch.zeros_like(param, dtype=torch.float32)
                rows[begun].append(self._row(param, param.grad, moments))
            options = {key: group[key] for key in ("lr", "momentum", "dampening", "weight_decay", "nesterov")}
            for taken, batch in enumerate(rows):
                self._stepper(index, ot.SGD).run(batch, taken, None, **options)
            torch.autograd.graph.increment_version(params)
        return loss


def _stored(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in scaled.DTYPES and hasattr(values, "placements"):
        refuse(f"state in {dtype} for a DTensor", "use torch.bfloat16, or octavo.torch.AdamW(state_bits=8)")
    return scaled.Scaled(values, dtype, name == "exp_avg_sq") if dtype in scaled.DTYPES else values


def _quantised(param: Tensor) -> bool:
    return isinstance(_private.local(param), QuantizedTensor)
