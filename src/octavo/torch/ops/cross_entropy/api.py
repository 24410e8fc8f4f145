"""`linear_cross_entropy`.

The gradients are linear in the upstream one. So forward works them out for an upstream of one, while it has each
chunk's logits, and backward only scales them. Where that cannot be done, backward computes the logits again.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK, cdiv
from octavo.plan.loss import checked, usual_chunk
from octavo.recipes import UNQUANTIZED, Recipe
from octavo.torch import autograd, backends, checks
from octavo.torch.library import Grads
from octavo.torch.ops import arguments
from octavo.torch.ops.cross_entropy import hopper, reference
from octavo.torch.ops.cross_entropy.reference import Settings
from octavo.torch.ops.cross_entropy.split import Share, localize
from octavo.torch.ops.linear.options import uncompiled
from octavo.torch.ops.quantize.api import draw_seed

_NO_GRADS = (None,) * 3


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    split: bool = False,
    sequence_dim: int | None = None,
) -> Tensor:
    """Return the fp32 cross-entropy of the logits x @ weight.T + bias, which exist a chunk of tokens at a time.

    The logits' GEMM is not quantised, and the loss sees its unrounded sums.

    Args:
        x: [..., H].
        weight: [V, H].
        labels: [...], each from 0 to V - 1, or `ignore_index`. They are not shifted.
        bias: [V].
        recipe: that of the two GEMMs of backward, or None for no quantisation.
        reduction: "mean" over the labels that are not ignored, "sum", or "none" for a loss in each label's place.
        label_smoothing: the share of the target that is spread over the whole vocabulary.
        softcap: turns each logit z into softcap * tanh(z / softcap).
        logit_scale: multiplies the logits, before any cap.
        z_loss: adds this times the square of its logits' log-sum-exp to each token's loss.
        chunk_size: the most tokens in a chunk. It is rounded up to a multiple of 128.
        split: says that the weight and the bias are DTensors whose rows are spread over some ranks, which all bring
            the same x and labels. Each gets the same loss, and the gradients of that one loss.
        sequence_dim: with `split`, the axis along which the ranks instead bring equal parts of x and the labels.
    """
    checks.tensor("x", x)
    checks.tensor("weight", weight)
    checks.tensor("labels", labels, checks.INTEGERS)
    checks.dimensions("x", x.shape, "[..., H]", 1)
    checks.dimensions("weight", weight.shape, "[V, H]", 2, 2)
    vocabulary, hidden, device = checks.count("the vocabulary", weight.shape[0], 1), x.shape[-1], x.device
    checks.like("weight", weight, (vocabulary, hidden), device)
    checks.like("labels", labels, x.shape[:-1], device)
    checks.optional("bias", bias, (vocabulary,), device)
    ignore_index = checks.count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    loss = checked(reduction, ignore_index, label_smoothing, softcap, logit_scale, z_loss)
    share = None
    if split:
        x, weight, bias, labels, share = localize(x, weight, bias, labels, sequence_dim)
        vocabulary = cdiv(vocabulary, share.group.size())
    elif sequence_dim is not None:
        raise ValueError("sequence_dim needs split=True")
    chunk = usual_chunk(vocabulary) if chunk_size is None else BLOCK * cdiv(checks.count("chunk_size", chunk_size, 1))
    settings = Settings(loss, UNQUANTIZED if recipe is None else Recipe.named(recipe), arguments.output_dtype(x), chunk)

    flat = labels.flatten().long()
    grads = autograd.grads(x, weight, bias) or _NO_GRADS
    on_hopper = settings.dtype != torch.float32 and backends.choose(device, checks.any_empty(x), plain=True) == "hopper"
    postponed = on_hopper and not split and grads[1] is not None and hopper.postpones(flat.shape[0], hidden, settings)
    summed = reduction != "none"
    # A sum over the tokens cannot be scaled token by token.
    early = summed or (grads[2] is None and (grads[1] is None or postponed))
    # Drawn even without gradients: a reentrant checkpoint's two passes must leave the generator in step.
    seed = draw_seed(None, device) if settings.recipe.stochastic_rounding else None
    inputs = x.reshape(flat.shape[0], hidden), weight, bias, flat, seed
    call = _Call(settings, grads, on_hopper, postponed, summed, early, share)
    losses = uncompiled(_run, inputs, call) if split else _run(inputs, call)
    if reduction == "mean":
        return losses / (flat != ignore_index).sum()
    return losses if summed else losses.view(labels.shape)


class _Call(NamedTuple):
    """With `early`, forward works out the gradients. With `postponed`, that of the weight is left as an operand."""

    settings: Settings
    grads: Grads
    hopper: bool
    postponed: bool
    summed: bool
    early: bool
    share: Share | None


def _run(inputs: tuple[Any, ...], call: _Call) -> Tensor:
    return _losses(inputs, call) if call.grads == _NO_GRADS else _Losses.apply(*inputs, call)  # type: ignore[no-any-return]


def _gain(settings: Settings) -> float:
    """Return the upstream gradient that the kernels are given. In FP16 it keeps small probabilities in range."""
    loss = settings.loss
    return 256 / (loss.scale * (1 + 100 * loss.z_loss)) if settings.dtype == torch.float16 else 1.0


def _losses(inputs: tuple[Any, ...], call: _Call) -> Tensor:
    losses = _sweep((*inputs[:-1], None), None, call._replace(grads=_NO_GRADS, postponed=False))[0]
    return losses.sum() if call.summed else losses


def _sweep(inputs: tuple[Any, ...], upstream: Tensor | None, call: _Call) -> list[Tensor]:
    if call.share is not None:
        return call.share.sweep(call.hopper, inputs, upstream, call.settings, call.grads)  # type: ignore[no-any-return]
    x, weight, bias, labels, seed = inputs
    sweep = hopper.sweep_postponed if call.postponed else hopper.sweep if call.hopper else reference.sweep
    return sweep(x, weight, bias, labels, upstream, seed, call.settings, call.grads)


class _Losses(autograd.Function):
    saves_inputs = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, seed: Any, call: _Call) -> Tensor:
        ctx.call, inputs = call, (x, weight, bias, labels, seed)
        if not call.early:
            ctx.save_for_backward(*inputs)
            return _losses(inputs, call)
        upstream = labels.new_full(labels.shape, _gain(call.settings), dtype=torch.float32)
        losses, *gradients = _sweep(inputs, upstream, call)
        ctx.save_for_backward(*inputs, *gradients)
        return losses.sum() if call.summed else losses

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, upstream: Tensor) -> autograd.Gradients:
        call, (x, weight, bias, labels, seed, *gradients) = ctx.call, ctx.saved_tensors
        # The mean of no tokens sends back an infinity.
        counted, gain = labels != call.settings.loss.ignore_index, _gain(call.settings)
        factors = torch.where(counted.any() if call.summed else counted, upstream, 0) / gain
        if not call.early:
            largest = F.pad(factors.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).amax()
            gradients = _sweep((x, weight, bias, labels, seed), factors / largest * gain, call)[1:]
            factors = largest
        factors, (of_x, of_weight, of_bias) = factors.reshape(factors.numel(), 1), call.grads
        dx, dweight, dbias = arguments.spread(gradients, (of_x, None if call.postponed else of_weight, of_bias))
        dx, dweight = _scaled(dx, factors, of_x), _scaled(dweight, factors, of_weight)
        if call.postponed:
            dweight = hopper.weight_gradient(x, factors, gradients[-hopper.OPERAND_PARTS :], len(weight), of_weight)
        return dx, dweight, _scaled(dbias, factors.flatten(), of_bias), None, None, None

    @staticmethod
    def formula(ctx: Any, upstream: Tensor) -> autograd.Gradients:
        """This holds all the logits."""
        if ctx.call.share is not None:
            raise RuntimeError("a loss over a split vocabulary has no second derivative")
        (x, weight, bias, labels, *_), (loss, _, dtype, _) = ctx.saved_tensors, ctx.call.settings

        def definition(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            x = x.masked_fill((labels == loss.ignore_index)[:, None], 0)
            with torch.autocast(x.device.type, enabled=False):
                products = x.to(dtype).float() @ weight.to(dtype).float().mT
            products = products if bias is None else products + bias
            losses = reference.token_losses(reference.capped(products, loss.scale, loss.cap), labels, loss)
            return losses.sum() if ctx.call.summed else losses

        return *autograd.pullback(definition, (x, weight, bias), upstream), None, None, None


def _scaled(gradient: Tensor | None, factors: Tensor, dtype: Any) -> Tensor | None:
    if gradient is None:
        return None
    if torch.compiler.is_compiling():
        return (gradient * factors).to(dtype)
    # One pass, with no fp32 product in between.
    return torch.mul(gradient, factors, out=torch.empty_like(gradient, dtype=dtype))
