"""A norm and an MLP."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from octavo.activations import Activation
from octavo.compat.transformer_engine._unsupported import one_of
from octavo.compat.transformer_engine.jax.cpp_extensions import noop_collective_op_set
from octavo.compat.transformer_engine.jax.dense import Names, dense
from octavo.compat.transformer_engine.jax.quantize import QuantizerSet, noop_quantizer_set
from octavo.compat.transformer_engine.jax.sharding import with_sharding_constraint_by_logical_axes as constrained
from octavo.jax import CollectiveOpSet, checks
from octavo.jax.ops.layernorm.api import activate, fused_mlp, mlp_arguments, norm

__all__ = ["layernorm_mlp"]

_PLAIN = {"gelu": "gelu", "silu": "silu", "relu": "relu", "quick_gelu": "qgelu", "squared_relu": "srelu"}
_GATED = dict(zip([*_PLAIN, "sigmoid"], ["geglu", "swiglu", "reglu", "qgeglu", "sreglu", "glu"], strict=True))
_ACTIVATIONS: dict[tuple[str, ...], str] = {("clamped_silu", "clamped_linear"): "clamped_swiglu"}
_ACTIVATIONS |= {(theirs,): ours for theirs, ours in _PLAIN.items()}
_ACTIVATIONS |= {(theirs, "linear"): ours for theirs, ours in _GATED.items()}
_PARAMETERS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array | None,
    kernels: Sequence[Array],
    biases: Sequence[Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: Names = None,
    dot_1_input_axes: Names = None,
    dot_2_input_axes: Names = None,
    kernel_1_axes: Names = None,
    kernel_2_axes: Names = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set,) * 2,
) -> Array:
    """The kernels are [H, len(activation_type), F] and [F, H]."""
    one_of("activation_type", tuple(activation_type), *_ACTIVATIONS)
    activation, (first, second) = (
        Activation.named(_ACTIVATIONS[tuple(activation_type)]),
        checks.pair("kernels", kernels),
    )
    checks.like("kernels[0]", first, (x.shape[-1], activation.inputs, second.shape[0]))
    for name, value in (activation_params or {}).items() if activation.clamped else ():
        one_of("each of activation_params", name, *_PARAMETERS)
        activation = dataclasses.replace(activation, **{_PARAMETERS[name]: value})  # type: ignore[arg-type]

    def layer(index: int, x: Array, kernel: Array, *axes: Names) -> Array:
        layout = ((-1,), (0,)), transpose_batch_sequence, axes[0], axes[1], None
        return dense(x, kernel, biases[index], *layout, collective_op_sets[index], quantizer_sets[index])

    x, settings = constrained(x, norm_input_axes), (norm_type, zero_centered_gamma, epsilon)
    placed, recipe = (constrained(first, kernel_1_axes), constrained(second, kernel_2_axes)), quantizer_sets[0].recipe
    if recipe == quantizer_sets[1].recipe:
        given = mlp_arguments(constrained(x, dot_1_input_axes), gamma, placed, biases, activation, settings)
        y = fused_mlp(given, beta, settings, activation, recipe, collective_op_sets, "float32", ffn1_ckpt_name)
        if y is not None:
            return checkpoint_name(y, ffn2_ckpt_name)
    normed = norm(x, gamma, beta, *settings)
    h = checkpoint_name(layer(0, normed, first, dot_1_input_axes, kernel_1_axes), ffn1_ckpt_name)
    y = layer(1, activate(h, activation, True), second, dot_2_input_axes, kernel_2_axes)
    return checkpoint_name(y, ffn2_ckpt_name)
