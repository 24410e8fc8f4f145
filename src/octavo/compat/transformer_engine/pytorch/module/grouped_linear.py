"""The grouped linear module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch.module.base import Device, Gemm, GemmModule, Init

_STACK = -1  # The slot of all the groups at once.


class GroupedLinear(GemmModule):
    """`octavo.torch.grouped_linear`. Separate weights are stacked in each call, which `single_grouped_weight` saves."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        check(locals())
        one_of("parallel_mode", parallel_mode, None, "column", "row")
        super().__init__(device, params_dtype, name, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.use_bias, self.return_bias = bias, return_bias
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias and bias
        if single_grouped_weight:
            self._parameter("weight", (num_gemms, out_features, in_features), init_method)
        if self.single_grouped_bias:
            self._bias("bias", (num_gemms, out_features), bias)
        for group in range(num_gemms):
            if not single_grouped_weight:
                self._parameter(f"weight{group}", (out_features, in_features), init_method)
            if not self.single_grouped_bias:
                self._bias(f"bias{group}", (out_features,), bias)

    def _reset(self, name: str) -> None:
        if name != "weight":
            super()._reset(name)
            return
        # An initialiser may go by a matrix's shape.
        for matrix in getattr(self, name).detach():
            self._inits[name](matrix)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Return the output and, with `return_bias`, a list of the biases. `m_splits` may stay on the device."""
        check({"dgrad_out": dgrad_out})
        if out is not None:
            refuse("out", "write into your own buffer with octavo.torch.grouped_gemm(out=)")
        if len(m_splits) != self.num_gemms:
            raise ValueError(f"m_splits must have num_gemms = {self.num_gemms} sizes, got {len(m_splits)}")
        rows = inp.shape[:-1].numel()
        if not isinstance(m_splits, Tensor) and (sum(m_splits) != rows or min(m_splits, default=0) < 0):
            raise ValueError(f"m_splits must share out the {rows} rows of inp, got {list(m_splits)}")
        weights, biases = self._members("weight"), self._members("bias")
        added = self.use_bias and not self.return_bias
        if self._one_by_one():
            parts = inp.flatten(0, -2).split([int(size) for size in m_splits])
            outputs = [
                self._linear(g, x, weights[g], biases[g] if added else None, is_first_microbatch)
                for g, x in enumerate(parts)
            ]
            y = torch.cat(outputs).view(*inp.shape[:-1], self.out_features)
        else:
            sizes, bias = torch.as_tensor(m_splits, device=inp.device), _stacked(biases) if added else None
            y = self._linear(_STACK, inp, _stacked(weights), bias, is_first_microbatch, sizes)
        return (y, [bias.to(y.dtype) for bias in biases]) if self.return_bias else y

    def _one_by_one(self) -> bool:
        """Whether gradients go straight to separate weights, which a stacked copy would hide."""
        return not self.single_grouped_weight and (self.fuse_wgrad_accumulation or self._queue is not None)

    def _members(self, kind: str) -> Any:
        if kind in self._inits:
            return getattr(self, kind)
        return [getattr(self, f"{kind}{group}") for group in range(self.num_gemms)]

    def _gemms(self) -> dict[int, Gemm]:
        weights = self._members("weight")
        if self._one_by_one():
            return {group: Gemm(weight, 1, "grouped_linear") for group, weight in enumerate(weights)}
        return {_STACK: Gemm(weights if self.single_grouped_weight else weights[0], self.num_gemms, "grouped_linear")}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take weights and biases stacked or separate, whichever way this module holds them."""
        for kind in ("weight", "bias"):
            whole, parts = prefix + kind, [f"{prefix}{kind}{group}" for group in range(self.num_gemms)]
            if kind in self._inits and whole not in state_dict and all(part in state_dict for part in parts):
                state_dict[whole] = torch.stack([state_dict.pop(part) for part in parts])
            elif f"{kind}0" in self._inits and parts[0] not in state_dict and whole in state_dict:
                state_dict |= {f"{whole}{group}": part for group, part in enumerate(state_dict.pop(whole))}
        super()._load_from_state_dict(state_dict, prefix, *others)


def _stacked(members: Tensor | list[Tensor]) -> Tensor:
    return members if isinstance(members, Tensor) else torch.stack(members)
