"""The arguments that this layer refuses, each with the Octavo way."""

from collections.abc import Mapping
from typing import Any, NoReturn

_PARALLEL = "use the parallel styles of octavo.torch.distributed"
_OVERLAP = "use all_gather_gemm and gemm_reduce_scatter of octavo.torch.distributed"
_ATTENTION = "octavo.torch.attention"
_UB = "overlap_ag", "overlap_rs", "overlap_rs_dgrad", "bulk_dgrad", "bulk_wgrad", "tp_comm_overlap"

# The names, the one value that each may have, and what to do instead.
_ROWS: list[tuple[tuple[str, ...], Any, str]] = [
    (("symmetric_ar_type",), None, _PARALLEL),
    ((*[f"ub_{name}" for name in _UB], "bulk_overlap"), False, _OVERLAP),
    (("ub", "ub_type", "extra_output"), None, _OVERLAP),
    (("fp8_output", "fp8_grad"), False, "call octavo.torch.quantize on the result, or give gemm an out_format"),
    (("fp8_mha",), False, f"{_ATTENTION} quantises its own operands, so set fp8_dpa alone"),
    (("custom_cache_manager",), None, f"give {_ATTENTION} an octavo.torch.KVCache"),
    (("return_max_logit",), False, f"{_ATTENTION} keeps no scores"),
    (("num_splits",), 1, f"{_ATTENTION} picks its own kernel"),
    (("score_mod", "score_mod_bprop"), None, f"give {_ATTENTION} a bias or a mask"),
    (("score_mod_tensors", "score_mod_bprop_tensors"), None, f"give {_ATTENTION} a bias or a mask"),
    (("cache_quantized_input",), False, "octavo.torch.LayerNormMLP keeps less for backward"),
    (("glu_interleave_size",), None, "octavo.torch.activation(interleaved=True) takes alternate columns"),
    (("amsgrad", "wd_after_momentum"), False, "use torch.optim, or the default rule"),
    (("with_amax_reduction",), False, "reduce octavo.torch.amax yourself, and give octavo.torch.quantize a factor"),
    (("amax_epsilon",), 0, "Octavo's scales are finite without it"),
    (("noop_flag",), None, "call octavo.torch.quantize only when it is needed"),
    (("D_dtype",), None, "give octavo.torch.grouped_gemm an out_format"),
    (("sm_margin",), 0, "only octavo.torch.gemm takes a limit, as max_sms"),
    (("calibrating",), False, "use Float8CurrentScaling, which needs no calibration"),
    (("scaling_factor_compute_algo",), None, "give octavo.torch.quantize your own factor"),
]
_NEUTRAL = {name: (neutral, way) for names, neutral, way in _ROWS for name in names}


def refuse(what: str, way: str) -> NoReturn:
    raise ValueError(f"{what} is not supported by Octavo's TransformerEngine layer: {way}")


def absent(name: str, way: str) -> NoReturn:
    """For a module's `__getattr__`, so that `hasattr` is false."""
    raise AttributeError(f"{name} is not in Octavo's TransformerEngine layer: {way}")


class Refused:
    """Stands for a name that must import, and raises at any use."""

    def __init__(self, name: str, way: str) -> None:
        self._why = name, way

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(*self._why)

    __getitem__ = __setitem__ = __instancecheck__ = __subclasscheck__ = __mro_entries__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        absent(*object.__getattribute__(self, "_why"))


def check(arguments: Mapping[str, Any]) -> None:
    """Refuse any of a call's arguments that asks for what this layer lacks. Other names pass."""
    for name, value in arguments.items():
        if name in _NEUTRAL and value is not None:
            neutral, way = _NEUTRAL[name]
            plain = isinstance(value, (int, float, str))
            if not plain or value != neutral:
                refuse(f"{name}={value!r}" if plain else name, way)


def one_of(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, got {value!r}")
