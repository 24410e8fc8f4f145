"""The implementation of experts that transformers knows as "octavo"."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from octavo.formats import BLOCK, Format
from octavo.torch.conversion import experts, lora
from octavo.torch.nn import decoding
from octavo.torch.quantized import Quantized

_TILES = Format("e4m3", (BLOCK, BLOCK), "fp32")


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("octavo", _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("octavo", _fp8_forward)
    lora.serve(_takes_adapters)
    decoding.watch_generate()


def _takes_adapters(module: Any) -> bool:
    chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return chosen == "octavo" and experts.is_experts(module) and experts.dispatches(module)


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: lora.Adapters | None = None
) -> Tensor:
    stacks = [experts.weight(self, name) for name in experts.weight_names(self)]
    run = experts.decode if decoding.few(hidden_states) and vars(self).get("fast_decoding", True) else experts.run
    return run(self, hidden_states, top_k_index, top_k_weights, stacks, adapters=adapters)


def _fp8_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: lora.Adapters | None = None
) -> Tensor:
    """For the modules in which transformers itself keeps a block FP8 checkpoint."""
    found = list(self.block_size or ()), self.activation_scheme, self.down_proj.dtype
    if found != ([BLOCK, BLOCK], "dynamic", torch.float8_e4m3fn):
        raise ValueError(f"the octavo experts need 128x128 blocks, dynamic activations and E4M3 weights, got {found}")
    stacks: list[experts.Weight] = []
    for name in experts.weight_names(self):
        data, scales = getattr(self, name), getattr(self, f"{name}_scale_inv").float()
        if name == "gate_up_proj" and scales.shape[1] % 2 == 0:
            # The loader joins two matrices that were tiled apart.
            data, scales = data.unflatten(1, (2, -1)), scales.unflatten(1, (2, -1))
        stacks.append(Quantized(data, scales, _TILES))
    return experts.run(self, hidden_states, top_k_index, top_k_weights, stacks, adapters=adapters)
