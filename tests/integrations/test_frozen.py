"""Layers and experts that run on a checkpoint's own data and scales."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import octavo.torch as ot
from octavo.formats import cdiv
from octavo.integrations import checkpoints
from tests.support import BF16, E4M3, assert_near, assert_same, reference_backend
from tests.support.pretrained import error, experts_step, small_model


def block_fp8(name, rows, columns, scales=None):
    """Return a weight's published tensors, and its values. No scale is a power of two, and each tile has its own."""
    data, tiles = (8 * torch.randn(rows, columns)).to(E4M3), (cdiv(rows), cdiv(columns))
    scales = 0.003 * (1 + 7 * torch.rand(tiles)) if scales is None else torch.full(tiles, scales)
    values = data.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return {name: data, f"{name}_scale_inv": scales}, values


def exact(target, *shape):
    """Small integers, which every FP8 recipe with power-of-two scales holds exactly."""
    return torch.randint(-7, 8, shape).to(target.device, BF16)


def frozen_layer(folder, target, rows, columns, scales=None, **options):
    stored, values = block_fp8("weight", rows, columns, scales)
    save_file(stored, folder / "model.safetensors")
    layer = nn.Linear(columns, rows, bias=False, device="meta", dtype=BF16)
    return checkpoints.load_into(layer, folder, device=target.device, **options), values.to(target.device)


def assert_layer(layer, values, target, overall):
    x, dy = exact(target, 5, values.shape[1]).requires_grad_(), exact(target, 5, values.shape[0])
    y = layer(x)
    got = {"y": y.detach(), "dx": torch.autograd.grad(y, x, dy)[0]}
    assert_near(got, {"y": x.detach().float() @ values.T, "dx": dy.float() @ values}, overall, 2 * overall)


@pytest.mark.broad
@pytest.mark.parametrize("shape", [(576, 7168), (896, 712)], ids=str)
def test_a_checkpoint_with_partial_edge_blocks_runs(tmp_path, target, shape):
    assert_layer(*frozen_layer(tmp_path, target, *shape), target, 4e-3)


@pytest.mark.parametrize(("recipe", "limit"), [("fp8_block", 4e-3), ("mxfp8", 4e-3), (None, 6e-3)])
def test_scales_that_are_no_powers_of_two_are_used_as_they_are(tmp_path, target, monkeypatch, recipe, limit):
    layer, values = frozen_layer(tmp_path, target, 256, 256, 0.3, recipe=recipe)
    if target.backend == "hopper" and recipe == "mxfp8":
        with pytest.raises(RuntimeError, match="cannot serve"):
            layer(exact(target, 5, 256))
        monkeypatch.delenv("OCTAVO_BACKEND")
    assert_layer(layer, values, target, limit)


@pytest.mark.slow
def test_stacked_experts_keep_the_scales_and_edge_blocks_of_each_matrix(tmp_path, target):
    eager = small_model("olmoe", intermediate_size=136).model.layers[0].mlp.experts
    module, stored = copy.deepcopy(eager), {}
    for expert in range(4):
        matrices = *eager.gate_up_proj.data[expert].chunk(2), eager.down_proj.data[expert]
        for role, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            parts, matrix[:] = block_fp8(f"{expert}.{role}_proj.weight", *matrix.shape)
            stored |= parts
    save_file(stored, tmp_path / "model.safetensors")
    got = experts_step(checkpoints.load_into(module, tmp_path).to(target.device), target.device)
    with reference_backend():
        want = experts_step(ot.convert(eager.requires_grad_(False), None, lambda *_: True), "cpu", torch.float32)
    # Only the activations are rounded. Scales rounded to powers of two would be off by a fifth.
    assert max(error(a.cpu(), b) for a, b in zip(got, want, strict=True)) < 0.08


def test_a_frozen_layer_passes_gradients_twice_and_makes_none_for_its_weight(tmp_path, target):
    frozen, values = frozen_layer(tmp_path, target, 256, 256)
    first = nn.Linear(16, 256, bias=False, device=target.device)
    x, dy, saved = exact(target, 8, 16).float(), exact(target, 8, 256).float(), []
    h = first(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        y = h + frozen(h)
    want = {"dw": (dy + dy @ values).T @ x}
    for _ in range(2):
        assert_near({"dw": torch.autograd.grad(y, first.weight, dy, retain_graph=True)[0]}, want, 4e-3, 1e-2)
    # A weight's gradient would need a copy of h.
    assert {tensor.data_ptr() for tensor in saved} == {buffer.data_ptr() for buffer in frozen.buffers()}
    assert not list(frozen.parameters())


@pytest.mark.parametrize("through", ["file", "state_dict"])
def test_saving_and_loading_keep_the_bytes_that_quantising_again_would_change(tmp_path, through):
    def holding(q):
        checkpoints.save({"weight": q}, tmp_path / "model.safetensors")
        return checkpoints.load_into(nn.Linear(256, 128, bias=False), tmp_path)

    weight = torch.randn(128, 256)
    weight[0, 0] = 225
    q = ot.quantize(weight, "mxfp8")
    assert not torch.equal(ot.quantize(q.dequantize(BF16), "mxfp8").scales, q.scales)
    layer = holding(q)
    if through == "state_dict":
        torch.save(layer.bfloat16().state_dict(), tmp_path / "state.pt")
        layer = holding(ot.quantize(torch.zeros_like(weight), "mxfp8"))
        layer.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_same([layer.weight.data.view(torch.uint8), layer.weight.scales], [q.data.view(torch.uint8), q.scales])
