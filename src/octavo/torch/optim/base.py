"""What the optimisers share: a step over lists of tensors, and loading a checkpoint."""

import collections
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo.torch import _private, checks, outputs
from octavo.torch.library import is_eager
from octavo.torch.ops.linear import loops
from octavo.torch.ops.multi_tensor import codes
from octavo.torch.ops.multi_tensor.api import backend_of, scalar, update
from octavo.torch.ops.multi_tensor.reference import Update
from octavo.torch.optim import clipping, state, stored

Group = dict[str, Any]


class _Batch(NamedTuple):
    """Parameters of one group and device that share their dtypes. `local` is this rank's part of `update`'s lists."""

    params: list[Tensor]
    grads: list[Tensor]
    local: list[list[Tensor]]
    keys: tuple[str, ...]
    lr: Tensor | None
    settings: Update


class Optimizer(torch.optim.Optimizer):
    """A parameter's state has the bits that it lacks of fp32, and if the rule has moments, those and `step`."""

    _MOMENTS: ClassVar[tuple[str, ...]]
    max_grad_norm: float | None
    _clipper: clipping.Clipper
    # Where everything lay in the last step that passed the checks. It holds no tensor, so state can be offloaded.
    _checked: Any

    def __init__(self, params: ParamsT, defaults: Group, max_grad_norm: float | None, norm_group: Any) -> None:
        self.max_grad_norm, self._checked = max_grad_norm, None
        self._clipper = clipping.Clipper(norm_group, max_grad_norm is not None)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "max_grad_norm": self.max_grad_norm,
            "_clipper": self._clipper,
            "_checked": None,
        }

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the last step's norm before clipping."""
        return self._clipper.norm

    @property
    def skipped_steps(self) -> Tensor | None:
        """With `max_grad_norm`, how many steps had a norm that was not finite, those with `found_inf` aside."""
        return self._clipper.skipped

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Told so, a GradScaler sets `grad_scale` and `found_inf` around `step`, and does not wait for the device.

        Others are told no. Lightning would refuse to clip, though `step` takes unscaled gradients just as well.
        """
        return isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler)

    def _settings(self, group: Group) -> Update:
        """Check a group's options and return them."""
        raise NotImplementedError

    def _moments(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._settings(group)
        if "max_grad_norm" in group:
            raise ValueError("max_grad_norm must be given to the optimiser, not to a group, since it spans them all")
        for param in group["params"]:
            checks.tensor("each parameter", param)
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError("params must name each parameter once, got one twice")
        self.param_groups.append(group)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in PyTorch; and each `main_grad` is filled with zeros."""
        super().zero_grad(set_to_none)
        if sums := _main_grads(self._params()):
            with torch.no_grad():
                _private.foreach("zero_", sums)
            for main in () if torch.compiler.is_compiling() else sums:
                loops.cleared(main)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> Any:
        """Take one step, by each parameter's `grad` plus its `main_grad`.

        Args:
            closure: computes and returns the loss, as in PyTorch.
            grad_scale: an fp32 tensor of one element, by which the gradients are divided as they are read.
            found_inf: another. Unless it is zero, nothing changes.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scaler = hasattr(self, "found_inf")
        if scaler:
            if grad_scale is not None or found_inf is not None:
                raise ValueError("grad_scale and found_inf must be left out where a GradScaler supplies them")
            grad_scale, found_inf = getattr(self, "grad_scale", None), self.found_inf  # type: ignore[attr-defined]
        with torch.no_grad():
            # Every check comes before the first write.
            grad_scale, found_inf = _scalar("grad_scale", grad_scale), _scalar("found_inf", found_inf)
            batches = [batch for group in self.param_groups for batch in self._batches(group, scaler)]
            eager = self._check(batches)
            if self.max_grad_norm is not None and (params := self._params()):
                given = [(batch.params, batch.local[1]) for batch in batches]
                grad_scale, found_inf = self._clipper.clip(params, given, self.max_grad_norm, grad_scale, found_inf)
            for batch in batches:
                _apply(batch, grad_scale, found_inf, eager)
            if not torch.compiler.is_compiling():
                stepped = [param for batch in batches for param in batch.params]
                # A shard's version is not that of the whole parameter.
                shards = [x for batch in batches if batch.local[0] is not batch.params for x in batch.local[0]]
                torch.autograd.graph.increment_version(stepped + shards)
                for main in _main_grads(stepped):
                    loops.stepped(main)
                self._clipper.warn()
        return loss

    def _batches(self, group: Group, scaler: bool) -> list[_Batch]:
        """Sort out a group's parameters that have a gradient, and make the state that they lack."""
        settings, moments = self._settings(group), self._moments(group)
        lr = _scalar("lr", group["lr"].float()) if isinstance(group["lr"], Tensor) else None
        kinds = collections.defaultdict(list)
        for param in group["params"]:
            if (grad := _with_main(param, scaler) if hasattr(param, "main_grad") else param.grad) is not None:
                kinds[param.device, param.dtype, type(param), grad.dtype, grad.layout, type(grad)].append((param, grad))
        batches = []
        for pairs in kinds.values():
            params, grads = [param for param, _ in pairs], [grad for _, grad in pairs]
            checks.tensor("each parameter", params[0])
            checks.tensor("each gradient", grads[0])
            keys, entries = state.keys(params[0].dtype, moments), [self.state[param] for param in params]
            for key in keys:
                if key and not all([key in entry for entry in entries]):  # noqa: C419
                    _complete(params, entries, key, moments == state.CODED)
            local = [params, grads, *[[entry[key] for entry in entries] if key else [] for key in keys]]
            if hasattr(params[0], "placements") or hasattr(grads[0], "placements"):
                for param, grad in pairs:
                    if (given := getattr(grad, "placements", None)) != (wanted := getattr(param, "placements", None)):
                        raise ValueError(f"each gradient must be sharded like its parameter, as {wanted}, got {given}")
                local = [[_private.local(x) for x in column] for column in local]
            batches.append(_Batch(params, grads, local, keys, lr, settings))
        return batches

    def _check(self, batches: list[_Batch]) -> bool:
        """Check the tensors, as far as they have changed. Return whether they can go straight to the kernels."""
        eager, places = is_eager(*[batch.local[:2] for batch in batches]), []
        for batch in batches:
            params, grads = batch.local[:2]
            shapes = [x.shape for x in params]
            if shapes != [x.shape for x in grads]:
                raise ValueError("each gradient must have its parameter's shape, but one of the two has been replaced")
            if eager:
                addresses = [[*map(Tensor.data_ptr, column)] for column in (params, *batch.local[2:])]
                places.append((batch.keys, shapes, [*map(Tensor.stride, params)], addresses))
        if not eager or places != self._checked:
            for batch in batches:
                for param in batch.params:
                    for key in batch.keys:
                        if key and (problem := state.problem(param, key, self.state[param][key])):
                            raise ValueError(problem)
                    # A cast has left this behind, and no checkpoint may have both.
                    for key in {"master", "remainder"} - {*batch.keys}:
                        self.state[param].pop(key, None)
            outputs.claim({"params": [x for batch in batches for x in batch.local[0]]}, {})
            if eager:
                self._checked = places
        return eager

    def state_dict(self) -> dict[str, Any]:
        def portable(_: Any, saved: dict[str, Any]) -> None:
            indices = [index for group in saved["param_groups"] for index in group["params"]]
            for param, index in zip(self._params(), indices, strict=True):
                if index in saved["state"]:
                    saved["state"][index] = stored.saved(param, saved["state"][index])

        with self.register_state_dict_post_hook(portable, True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in PyTorch, but the state takes this optimiser's form, in the tensors that a captured graph uses."""
        loaded: dict[Tensor, dict[str, Tensor]] = {}
        old, rates = self.state, [group["lr"] for group in self.param_groups]

        def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            """Keep the state from PyTorch, which would round it to each parameter's dtype."""
            groups = [{**self.defaults, **group} for group in saved["param_groups"]]
            for ours, theirs in zip(self.param_groups, groups, strict=False):
                theirs.pop("state_bits", None)
                theirs |= {key: ours[key] for key in ours.keys() & {"state_bits"}}
                # Apex and TransformerEngine keep Adam's count in the group. Any other "step" there is the user's.
                entries = [saved["state"].get(index, ()) for index in theirs["params"]]
                uncounted = any("exp_avg" in entry and "step" not in entry for entry in entries)
                step = theirs.pop("step", None) if uncounted else None
                self._settings(theirs)
                for param, index in zip(ours["params"], theirs["params"], strict=False):
                    if index in saved["state"]:
                        loaded[param] = stored.checked(param, index, saved["state"][index], self._MOMENTS, step)
            return {"state": {}, "param_groups": groups}

        @torch.no_grad()
        def install(_: Any) -> None:
            filled: dict[Tensor, float] = {}
            for group, rate in zip(self.param_groups, rates, strict=True):
                coded, floor = self._moments(group) == state.CODED, codes.floor(self._settings(group))
                for param in group["params"]:
                    given = stored.converted(param, loaded[param], coded, floor) if param in loaded else {}
                    known = state.keys(param.dtype, state.CODED if coded else self._MOMENTS)
                    if entry := _installed(param, given, old.get(param, {}), known, coded):
                        self.state[param] = entry
                if isinstance(rate, Tensor):
                    # Groups may share one tensor, which can hold only one rate.
                    lr = float(group["lr"])
                    group["lr"] = (rate if filled.setdefault(rate, lr) == lr else rate.clone()).fill_(lr)

        with self.register_load_state_dict_pre_hook(withhold), self.register_load_state_dict_post_hook(install, True):
            super().load_state_dict(state_dict)


def _installed(
    param: Tensor, given: dict[str, Tensor], old: dict[str, Tensor], keys: tuple[str, ...], coded: bool
) -> dict[str, Tensor]:
    """Return the `given` state in the `old` tensors. The others are reset, since a graph would go on using them."""
    entry = {}
    for key in [*given, *[key for key in keys if key in old and key not in given]]:
        fits = key in old and not state.problem(param, key, old[key])
        entry[key] = old[key] if fits else state.initial(param, key, coded)
        value = given[key] if key in given else state.initial(param, key, coded)
        _private.local(entry[key]).copy_(state.shard(value, entry[key]))
    return entry


def _complete(params: list[Tensor], entries: list[dict[str, Tensor]], key: str, coded: bool) -> None:
    state.refuse_capture(params[0].device)
    for param, entry in zip(params, entries, strict=True):
        if (state.FLOATS[0] if coded else state.SCALES) in entry:
            raise ValueError("state_bits must not change in a run; load the state_dict into a new optimiser instead")
        if key not in entry:
            entry[key] = state.initial(param, key, coded)


def _apply(batch: _Batch, grad_scale: Tensor | None, found_inf: Tensor | None, eager: bool) -> None:
    device, local = batch.params[0].device, batch.local
    gathered = []
    if state.SCALES in batch.keys and hasattr(batch.params[0], "placements"):
        local = [list(column) for column in local]
        for index, param in enumerate(batch.params):
            if (whole := state.home(param)) is not param:
                local[0][index], local[1][index] = _private.local(whole), _private.local(state.home(batch.grads[index]))
                gathered.append((param, whole))
    # A model may span several devices.
    scalars = [None if x is None else x.to(device) for x in (batch.lr, grad_scale, found_inf)]
    # The op would ask again, of each tensor, whether it is plain.
    run: Any = update.__wrapped__ if eager and not gathered else update  # type: ignore[attr-defined]
    run(*local, *scalars, batch.settings, backend_of(device))
    for param, whole in gathered:
        _private.local(param).copy_(state.shard(whole, param))


def _scalar(name: str, value: Any) -> Tensor | None:
    return None if value is None else scalar(name, value, getattr(value, "device", torch.device("cpu"))).view(())


def _main_grads(params: list[Tensor]) -> list[Tensor]:
    return [main for param in params if (main := getattr(param, "main_grad", None)) is not None]


def _with_main(param: Any, scaler: bool) -> Tensor | None:
    grad, main = param.grad, param.main_grad
    if main is None or not param.requires_grad:
        return grad
    if scaler:
        raise ValueError("a GradScaler cannot see main_grad; pass grad_scale and found_inf to step instead")
    checks.shaped("main_grad", main, param.shape, param.device)
    # A weight that is also used outside Octavo's layers gets that part of its gradient from autograd.
    return main if grad is None or grad is main else main.float() + grad
