"""RoPE on the Triton kernel. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import opaque


def _parts(x: Tensor, heads: list[int], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape[0], x.shape[1], count, x.shape[3]) for count in heads]


def _whole(gradients: list[Tensor], *_: object) -> Tensor:
    batch, length, __, size = gradients[0].shape
    return gradients[0].new_empty(batch, length, sum(part.shape[2] for part in gradients), size)


@opaque(_parts)
def forward(
    x: Tensor,
    heads: list[int],
    angles: Tensor,
    starts: Tensor | None,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
) -> list[Tensor]:
    from octavo.torch.ops.rope import triton_kernel

    parts = _parts(x, heads)
    triton_kernel.turn(x.split(heads, 2), parts, angles, starts, positions, cu_seqlens, interleaved, 1.0)
    return parts


@opaque(_whole)
def backward(
    gradients: list[Tensor],
    angles: Tensor,
    starts: Tensor | None,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
) -> Tensor:
    from octavo.torch.ops.rope import triton_kernel

    dx = _whole(gradients)
    parts = dx.split([part.shape[2] for part in gradients], 2)
    triton_kernel.turn(gradients, parts, angles, starts, positions, cu_seqlens, interleaved, -1.0)
    return dx
