"""Which of our activations a transformers experts module applies. Functions are known by where they are defined."""

from typing import Any

from torch import nn

from octavo.activations import ACTIVATIONS, Activation
from octavo.torch import _private
from octavo.torch.conversion.classes import origin

# Each `act_fn` class, with our name for it alone and as a gate.
_FUNCTIONS = {
    "torch.nn.modules.activation.SiLU": ("silu", "swiglu"),
    "torch.nn.modules.activation.ReLU": ("relu", "reglu"),
    "transformers.activations.SiLUActivation": ("silu", "swiglu"),
    "transformers.activations.GELUTanh": ("gelu", "geglu"),
    "transformers.activations.ReLUSquaredActivation": ("srelu", "sreglu"),
}
_PLAIN_GATE = "transformers.integrations.moe._default_apply_gate"
_FP8_GATE = "transformers.integrations.finegrained_fp8.FP8Experts._apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"


def recognise(experts: Any) -> tuple[Activation | None, bool]:
    """Return the activation, or None if the module's own must be called, and whether gate and up alternate."""
    if not experts.has_gate:
        return function(experts.act_fn, 0), False
    if "_apply_gate" in experts.__dict__:
        return None, False
    gate = origin(type(experts), "_apply_gate")
    if gate == _GPT_OSS_GATE:
        usual = ACTIVATIONS["clamped_swiglu"]
        if experts.alpha == usual.alpha and experts.limit == usual.limit:
            return usual, True
        return Activation("silu", True, experts.alpha, experts.limit, 1.0), True
    if gate == _PLAIN_GATE or (gate == _FP8_GATE and experts.swiglu_alpha is None and experts.limit is None):
        return function(experts.act_fn, 1), False
    return None, False


def function(act_fn: object, gated: int) -> Activation | None:
    if not isinstance(act_fn, nn.Module) or _private.forward_hooks(act_fn):
        return None
    names = _FUNCTIONS.get(origin(type(act_fn)))
    return None if names is None else ACTIVATIONS[names[gated]]
