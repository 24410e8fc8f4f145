"""The check of a whole model against the eager one, which is no longer in memory by then."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from octavo.cli.bench import accuracy
from octavo.cli.bench.sweep import WrongResult
from octavo.torch import _private

_SAMPLES = 1 << 16  # of each gradient
_EMBEDDING_RMS = 16
_LOSS_LIMIT = 0.005
# By the coarsest element type, the limits on a kind of gradient and on its worst layer. A lost one scores 1.
# They leave room for experts, since rounding flips some tokens' last choice.
_GRADIENT_LIMITS = {"bf16": (0.2, 0.3), "e4m3": (0.35, 0.5), "e5m2": (0.5, 0.7), "e2m1": (0.9, 1.2)}
# The same for decoded logits and their worst token. Unrelated ones score 1.4.
_LOGIT_LIMITS = {"bf16": (0.2, 0.5), "e4m3": (0.7, 1.1), "e5m2": (0.9, 1.2), "e2m1": (1.4, 1.6)}


def of_step(backward: Callable[[], Tensor], model: Any) -> dict[str, Tensor]:
    """Return the loss, and a fixed sample of every gradient. Those of one kind share a matrix, a row for each layer."""
    with model.get_input_embeddings().register_forward_hook(_enlarged):
        loss = backward()
    generator, kinds = torch.Generator(loss.device).manual_seed(0), defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        picks = torch.randint(parameter.numel(), (_SAMPLES,), generator=generator, device=loss.device)
        own = _private.local(parameter if parameter.grad is None else parameter.grad)
        sample = own.new_zeros(_SAMPLES) if parameter.grad is None else own.flatten()[picks]
        kinds["d " + re.sub(r"\.\d+\.", ".*.", name)].append(sample)
    return {"loss": loss.float().cpu()} | {kind: torch.stack(rows).float().cpu() for kind, rows in kinds.items()}


def _enlarged(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
    """Make the embeddings outweigh the blocks' outputs.

    Otherwise random blocks magnify each other's rounding, and right FP8 gradients are off by 0.5, which hides wrong
    ones. Half of the signs flip, or a tied head would be sure of the very token that it was given.
    """
    scale = _EMBEDDING_RMS / embeddings.detach().float().square().mean().sqrt()
    signs = 1 - 2 * (torch.arange(embeddings.shape[-1], device=embeddings.device) % 2)
    return embeddings * (scale * signs).to(embeddings.dtype)


def judge(got: Mapping[str, Tensor], want: Mapping[str, Tensor], element: str) -> dict[str, float]:
    """Return the errors as metrics, or raise if one is past its limit."""
    limit, row_limit = (_GRADIENT_LIMITS if "loss" in want else _LOGIT_LIMITS)[element]
    metrics = accuracy.worst(
        accuracy.compare(name, got[name], want[name], limit=limit, row_limit=row_limit)
        for name in want
        if name != "loss"
    )
    if "loss" in want:
        metrics["loss_error"] = float(got["loss"] / want["loss"] - 1)
        if not abs(metrics["loss_error"]) <= _LOSS_LIMIT:
            raise WrongResult(f"the loss is off by {metrics['loss_error']:.3g}; the limit is {_LOSS_LIMIT}")
    return metrics
