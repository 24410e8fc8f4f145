"""Lends PyTorch's buffers and streams to the Hopper kernels."""

import torch


def refusal(device: torch.device) -> str | None:
    """Return why the Hopper kernels cannot run on `device`, or None if they can."""
    return "this build has no Hopper kernels"
