"""Names from inside TransformerEngine that unmodified programs import, such as its own tests. `install` adds them.

A client may take a name that imports for a feature that works. So before adding one, find each `try` and `hasattr` of
the clients that it would satisfy. Megatron captures graphs if `pytorch.graph` imports, for one.
"""

import enum
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import torch

import octavo
from octavo.compat.transformer_engine._unsupported import Refused
from octavo.compat.transformer_engine.pytorch import MXFP8Tensor, padding
from octavo.compat.transformer_engine.pytorch.attention import masks
from octavo.compat.transformer_engine.pytorch.module import base

_ATTENTION = "attention.dot_product_attention"


def _groups_run_together(recipe: Any, dtype: torch.dtype) -> bool:
    """Whether a `GroupedLinear` is sure to leave the sizes of its groups on the device."""
    return recipe is None or isinstance(recipe._counterpart, octavo.Recipe)


# All names are under `transformer_engine.pytorch`.
_WORKING: dict[str, Any] = {
    "MXFP8TensorStorage": MXFP8Tensor,  # Here every storage is a tensor.
    "_extra_state.UNSAFE_PICKLE_EXTRA_STATE_ENV": "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE",  # A load still only warns.
    f"{_ATTENTION}.context_parallel.pad_thd_sequences_for_cp": padding.pad_thd_sequences_for_cp,  # BioNeMo's collator.
    f"{_ATTENTION}.utils.check_set_window_size": masks.window_of,
    "module.grouped_linear.is_module_grouped_tensor_path_supported": _groups_run_together,
    "module.is_module_grouped_tensor_path_supported": _groups_run_together,
    "router.QBHistogramMode": enum.IntEnum("QBHistogramMode", "TWO_KERNEL FUSED_ATOMIC", start=0),
    "utils.attention_mask_func": lambda scores, mask: scores.masked_fill_(mask, -10000.0),
    "utils.gpu_autocast_ctx": lambda **options: torch.autocast(base.place(None).type, **options),
    "utils.is_non_tn_fp8_gemm_supported": lambda: False,  # Other layouts need the columnwise copy.
}
# What to do instead, and the names.
_REFUSED = {
    "octavo.torch.attention picks its own kernel": (
        f"{_ATTENTION}._attention_backends",
        f"{_ATTENTION}.utils.AttentionLogging",
        f"{_ATTENTION}.utils.AttentionParams",
        f"{_ATTENTION}.utils.FlashAttentionUtils",
        f"{_ATTENTION}.utils.get_attention_backend",
        "cpp_extensions.fused_attn.FusedAttnBackend",
    ),
    "_extra_state is never unpickled": (
        "_extra_state.CheckpointExtraStatePolicy",
        "_extra_state._RECIPE_POLICIES",
        "_extra_state.should_load_extra_state_pickle",
    ),
    "a recipe's to_octavo() has its formats, and octavo.torch.DelayedState its scales": (
        "constants.FP8BwdTensorIdx",
        "constants.FP8FwdTensorIdx",
        "quantization.NVFP4BlockScalingRecipeState",
        "quantization._amax_and_scale_update",
    ),
    "build an octavo.Recipe, and give that to autocast": (
        "custom_recipes.quantizer_factory_zoo.mxfp8_fwd_nvfp4_bwd_factory",
        "custom_recipes.reference_nvfp4.nvfp4_ref_rht_2d_factory",
    ),
    "the modules tell a recomputation from a first pass by themselves": (
        "distributed.in_fp8_activation_recompute_phase",
        "distributed.is_fp8_activation_recompute_enabled",
    ),
    "call octavo.torch.grouped_linear": ("module.grouped_linear._GroupedLinear",),
    "use torch.cuda.make_graphed_callables": ("make_graphed_callables",),
}


def add() -> None:
    refused = {name: Refused(name.rpartition(".")[2], way) for way, names in _REFUSED.items() for name in names}
    for name, value in (_WORKING | refused).items():
        _set(f"transformer_engine.pytorch.{name}", value)


def _set(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    if owner not in sys.modules:
        sys.modules[owner] = importlib.util.module_from_spec(ModuleSpec(owner, None))
        _set(owner, sys.modules[owner])
    setattr(sys.modules[owner], name, value)
