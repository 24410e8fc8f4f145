"""The grouped linear module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.pytorch.module import extra_state, weights
from octavo.compat.transformer_engine.pytorch.module.base import Device, Gemm, GemmModule, Init
from octavo.compat.transformer_engine.pytorch.quantized_tensor import plain
from octavo.torch import checks
from octavo.torch.ops import arguments

_STACK = -1  # The slot of all the groups at once.


class GroupedLinear(GemmModule):
    """`octavo.torch.grouped_linear`. Each of its three products is one grouped GEMM, however the weights are held."""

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
        super().__init__(locals())
        if parallel_mode is not None and self.tp_size > 1:
            refuse("tp_size > 1 in a GroupedLinear", "give it this rank's widths, and exchange the tokens around it")
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.use_bias, self.return_bias = bias, return_bias
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias and bias
        # Megatron asks these whether `_extra_state` is TransformerEngine's pickle, to be split among the groups.
        self.fp8, self.fp8_calibration, self.fp8_meta = False, False, {"fp8_checkpoint": False}
        if single_grouped_weight:
            self._weight("weight", (num_gemms, out_features, in_features), init_method, parallel_mode)
        if self.single_grouped_bias:
            self._bias("bias", (num_gemms, out_features), bias, parallel_mode)
        for group in range(num_gemms):
            if not single_grouped_weight:
                self._weight(f"weight{group}", (out_features, in_features), init_method, parallel_mode)
            if not self.single_grouped_bias:
                self._bias(f"bias{group}", (out_features,), bias, parallel_mode)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Return the output and, with `return_bias`, the biases. `m_splits` may stay on the device.

        The output is copied to any `out`, and inp's gradient to any `dgrad_out`. Rows past the last group stay as
        they are there.
        """
        if len(m_splits) != self.num_gemms:
            raise ValueError(f"m_splits must have num_gemms = {self.num_gemms} sizes, got {len(m_splits)}")
        rows = inp.shape[:-1].numel()
        if not isinstance(m_splits, Tensor) and (sum(m_splits) != rows or min(m_splits, default=0) < 0):
            raise ValueError(f"m_splits must share out the {rows} rows of inp, got {list(m_splits)}")
        x, members, listed = arguments.as_matrix(plain(inp)), self._members("weight"), not self.single_grouped_weight
        biases = self._members("bias") if self.use_bias or self.return_bias else []
        bias = None
        if self.use_bias and not self.return_bias:
            bias = biases[0] if self.single_grouped_bias else torch.stack(biases)
        sizes = weights.uploaded(m_splits, x)
        for name, buffer, width in (("out", out, self.out_features), ("dgrad_out", dgrad_out, self.in_features)):
            if buffer is not None:
                dtype = arguments.output_dtype(x) if name == "out" else x.dtype
                checks.shaped(name, buffer, (rows, width), x.device, (dtype,))
        if dgrad_out is not None:
            x = _Copied.apply(x, sizes, (None, dgrad_out))  # type: ignore[no-untyped-call]
        options = self._options(_STACK, self.num_gemms, x.device)
        weight, ready = self._operands(_STACK, members, listed, options["recipe"], is_first_microbatch)
        if listed and self._sinks and options["recipe"] is None:
            y = weights.unquantized_groups(x, weight, bias, sizes, self.fuse_wgrad_accumulation, self._queue)
        else:
            y = ot.grouped_linear(x, weight, sizes, bias, quantized_weight=ready, **options)
        if out is not None:
            y = _Copied.apply(y, sizes, (out, None))  # type: ignore[no-untyped-call]
        y = y.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return y
        return y, biases[0].to(y.dtype) if self.single_grouped_bias else [bias.to(y.dtype) for bias in biases]

    def _members(self, kind: str) -> list[Tensor]:
        """Return the one stack, or each group's own."""
        names = [kind] if kind in self._inits else [f"{kind}{group}" for group in range(self.num_gemms)]
        return [getattr(self, name) for name in names]

    def _gemms(self) -> dict[int, Gemm]:
        return {_STACK: Gemm(self._members("weight"), self.num_gemms, "grouped_linear")}

    def get_extra_state(self) -> Tensor:
        """Separate weights whose gradients bypass autograd have a slot each."""
        self.init_fp8_metadata()
        return extra_state.encode(self._states, by_group=self._sinks and not self.single_grouped_weight)

    def set_extra_state(self, state: Any) -> None:
        states = extra_state.decode(state)
        self._states = {_STACK: extra_state.joined(list(states.values()))} if states else {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take weights and biases stacked or separate, whichever way this module holds them."""
        for kind in ("weight", "bias"):
            whole, parts = prefix + kind, [f"{prefix}{kind}{group}" for group in range(self.num_gemms)]
            if kind in self._inits and whole not in state_dict and all(part in state_dict for part in parts):
                state_dict[whole] = torch.stack([state_dict.pop(part) for part in parts])
            elif f"{kind}0" in self._inits and parts[0] not in state_dict and whole in state_dict:
                state_dict |= {f"{whole}{group}": part for group, part in enumerate(state_dict.pop(whole))}
        # A subclass's hooks are shown none, since Megatron's would unpickle it.
        key = prefix + "_extra_state"
        stored = state_dict.get(key)
        if stored is not None:
            state_dict[key] = extra_state.encode({})
        super()._load_from_state_dict(state_dict, prefix, *others)
        if stored is not None:
            state_dict[key] = stored
            self.set_extra_state(stored)


class _Copied(torch.autograd.Function):
    """Passes rows on by way of a caller's buffer, and their gradient by way of another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Tensor, buffers: tuple[Tensor | None, Tensor | None]) -> Tensor:
        ctx.live, ctx.buffer = (torch.arange(len(x), device=x.device) < sizes.sum())[:, None], buffers[1]
        return _written(x, ctx.live, buffers[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd gets the gradient itself, since the buffer's spare rows hold none.
        _written(gradient, ctx.live, ctx.buffer)
        return gradient, None, None


def _written(x: Tensor, live: Tensor, buffer: Tensor | None) -> Tensor:
    return (x if buffer is None else torch.where(live, x, buffer, out=buffer)).detach()
