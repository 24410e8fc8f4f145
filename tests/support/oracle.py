"""What the ops must give, worked out in fp64 on the CPU, a group at a time, with no code shared with Octavo."""

import itertools

import torch
import torch.nn.functional as F

# The value of each non-negative finite E4M3 code.
VALUES = torch.tensor([(c % 8 / 8 + (c >= 8)) * 2.0 ** (max(c // 8, 1) - 7) for c in range(127)], dtype=torch.float64)
_MIDPOINTS = (VALUES[1:] + VALUES[:-1]) / 2
_POWERS = torch.tensor([2.0**exponent for exponent in range(-126, 128)], dtype=torch.float64)


def exact(x):
    return x.detach().cpu().double()


def slices(sizes):
    return [slice(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def quantize(x, format):
    """Return the codes, scales and dequantised values of x [..., R, C], with blocks along C."""
    x, (rows, columns) = exact(x).contiguous(), x.shape[-2:]
    height = 128 if format == "fp8_tile" else 1
    scales = x.new_ones(*x.shape[:-2], -(-rows // height), -(-columns // 128))
    spread = torch.ones_like(x)
    for j in range(scales.shape[-1]):
        amax = x[..., 128 * j : 128 * j + 128].abs().amax(-1)
        amax = F.pad(amax, (0, -rows % height)).unflatten(-1, (scales.shape[-2], height)).amax(-1)
        fitting = _POWERS[torch.searchsorted(448 * _POWERS, amax.nan_to_num(0, 0))]
        scales[..., j] = torch.where(amax == 0, 1, torch.where(amax.isfinite(), fitting, torch.nan))
        spread[..., 128 * j : 128 * j + 128] = scales[..., torch.arange(rows) // height, j, None]
    scaled = (x / spread).abs().nan_to_num(0)
    below, above = torch.searchsorted(_MIDPOINTS, scaled), torch.searchsorted(_MIDPOINTS, scaled, right=True)
    nearest = torch.where(below % 2 == 0, below, above)
    codes = torch.where(spread.isnan(), 0x7F, nearest + 128 * x.signbit())
    return codes.byte(), scales.float(), VALUES[nearest].copysign(x) * spread


def values(x, format, axis=-1, sizes=None):
    """Return what x dequantises to."""
    if sizes is None:
        return quantize(x.movedim(axis, -1), format)[2].movedim(-1, axis)
    result = torch.zeros(x.shape, dtype=torch.float64)
    for rows in slices(sizes):
        if rows.stop > rows.start:
            result[rows] = values(x[rows], format, axis)
    return result


def product(a, b, sizes=None):
    """Return the dense or ragged product, and that of the absolute values, which bounds the error of a sum."""
    return _product(a, b, sizes), _product(a.abs(), b.abs(), sizes)


def _product(a, b, sizes):
    if sizes is None:
        return a @ b
    if b.ndim == 2:
        return torch.stack([a[:, rows] @ b[rows] for rows in slices(sizes)])
    rest = a.new_zeros(len(a) - sum(sizes), b.shape[2])
    return torch.cat([*(a[rows] @ matrix for rows, matrix in zip(slices(sizes), b, strict=True)), rest])


def per_row(bias, sizes, rows):
    return F.pad(exact(bias).repeat_interleave(torch.tensor(sizes), 0), (0, 0, 0, rows - sum(sizes)))


def moe(x, expert_ids, expert_weights, gate_up, down, gate_up_bias=None, down_bias=None, activation=None):
    """Unquantised experts, for autograd to differentiate."""
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
        h = F.linear(x[tokens], first, None if gate_up_bias is None else gate_up_bias[expert])
        gate, up = h.tensor_split(2, 1)
        a = F.silu(gate) * up if activation is None else activation(h)
        rows = F.linear(a, second, None if down_bias is None else down_bias[expert])
        y = y.index_add(0, tokens, expert_weights[tokens, slots, None] * rows)
    return y
