import json
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from torch.utils import _pytree

import octavo.torch as ot
from octavo.formats import FORMATS
from octavo.integrations import checkpoints
from octavo.integrations.checkpoints import CheckpointError, api

INDEX = "model.safetensors.index.json"


def bits(value):
    leaves, structure = _pytree.tree_flatten(value)
    return structure, [(leaf.dtype, leaf.shape, leaf.cpu().flatten().view(torch.uint8).tolist()) for leaf in leaves]


@pytest.fixture
def folder(tmp_path):
    """A block FP8 layer with cut edge blocks and scales that are no powers of two, which lie in another shard."""
    shards = {
        "a.safetensors": {"0.weight": torch.ones(130, 200).to(torch.float8_e4m3fn), "0.bias": torch.ones(130)},
        "b.safetensors": {"0.weight_scale_inv": torch.full((2, 2), 0.3)},
    }
    for file, tensors in shards.items():
        save_file(tensors, tmp_path / file)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}, indent=1))
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_our_own_tensors_come_back_exactly(tmp_path, device):
    x = torch.randn(2, 33, 35, device=device, dtype=torch.float16)
    values = {f"{name}{axis}": ot.quantize(x, name, axis) for name in FORMATS for axis in (-1, -2)}
    both = ot.quantize(x, "fp8_tile", both_axes=True)
    values |= {"both": both, "turned": both.mT, "empty": ot.quantize(x[:, :0], "mxfp4"), "x": x, "x_scale_inv": x}
    checkpoints.save(values, tmp_path / "q.safetensors")
    loaded = checkpoints.load(tmp_path / "q.safetensors", device)
    assert {name: bits(value) for name, value in loaded.items()} == {name: bits(v) for name, v in values.items()}


def test_a_file_of_version_1_opens():
    values = checkpoints.load(Path(__file__).parents[1] / "data" / "octavo_v1.safetensors")
    assert set(values) == set(FORMATS)
    for q in values.values():
        torch.testing.assert_close(q.dequantize(), torch.tensor([[6.0, -3.0, 0.0], [1.5, 6.0, -6.0]]))


def test_a_later_version_is_refused(tmp_path):
    save_file({}, tmp_path / "q.safetensors", {"octavo": '{"version": 2}'})
    with pytest.raises(CheckpointError, match="q.safetensors has format version 2"):
        checkpoints.load(tmp_path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    path = tmp_path / "q.safetensors"
    checkpoints.save({"x": torch.ones(3)}, path)
    with pytest.raises(ValueError, match="'g' was quantised with group_sizes"):
        checkpoints.save({"g": ot.quantize(torch.ones(4, 4), "fp8_block", 0, torch.tensor([4]))}, path)
    monkeypatch.setattr(api, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save({"x": torch.zeros(3)}, path)
    assert list(tmp_path.iterdir()) == [path]
    assert checkpoints.load(path)["x"].tolist() == [1, 1, 1]


def test_an_index_saved_on_windows_reads_the_same(folder):
    want = bits(checkpoints.load(folder))
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert bits(checkpoints.load(folder)) == want


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def scales(folder, tensors):
    save_file(tensors, folder / "b.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut(f / "a.safetensors", -1), "a.safetensors: is truncated .* inside tensor '0.weight'"),
        (lambda f: cut(f / "a.safetensors", 20), "a.safetensors: is truncated inside its header"),
        (lambda f: cut(f / INDEX, 20), "index.json is not valid JSON"),
        (lambda f: (f / "a.safetensors").write_text("version 1 of a pointer"), "a.safetensors: is not a safetensors"),
        (lambda f: (f / "b.safetensors").unlink(), "b.safetensors is missing.*'0.weight_scale_inv'"),
        (lambda f: (f / INDEX).unlink(), "but no model.safetensors.index.json"),
        (lambda f: scales(f, {}), "b.safetensors: tensor '0.weight_scale_inv' is missing"),
        (
            lambda f: scales(f, {"0.weight_scale_inv": torch.ones(1, 2)}),
            r"b.safetensors: tensor '0.weight_scale_inv' must have shape \[2, 2\], got \[1, 2\]",
        ),
        (
            lambda f: (f / INDEX).write_text('{"weight_map": {"w": "sub/a.safetensors"}}'),
            "'w' must be in .* same folder",
        ),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(folder)


def test_a_packed_layer_keeps_its_scales_through_casts_and_passes_gradients(folder, target):
    model = checkpoints.load_into(nn.Sequential(nn.Linear(200, 130, device="meta")), folder, device=target.device)
    model.bfloat16().float()
    assert [name for name, _ in model.named_parameters()] == ["0.bias"]
    assert model[0].weight.scales.tolist() == torch.full((2, 2), 0.3).tolist()
    x = torch.ones(3, 200, device=target.device, requires_grad=True)
    with ot.cached_weights(model):
        y = model(x)
    y.sum().backward()
    # 0.3 is not exact, and its error adds up over 200 terms in fp32.
    torch.testing.assert_close(y, torch.full_like(y, 61), rtol=1e-5, atol=0)
    torch.testing.assert_close(x.grad, torch.full_like(x, 39), rtol=1e-5, atol=0)
    checkpoints.unpack(model)
    assert type(model[0]) is ot.Linear
    torch.testing.assert_close(model[0].weight, torch.full_like(model[0].weight, 0.3))


def test_a_subclass_with_delayed_scaling_packs_and_unpacks(folder):
    class Own(ot.Linear):
        pass

    model = checkpoints.load_into(nn.Sequential(Own(200, 130, recipe="fp8_delayed")), folder)
    assert model(torch.ones(200)).round().tolist() == [61] * 130
    checkpoints.unpack(model)
    assert type(model[0]) is Own


@pytest.mark.parametrize(
    ("layers", "file", "message"),
    [
        ([(200, 131)], "", r"a.safetensors: tensor '0.bias' gives shape \[130\]"),
        ([(200, 130), (1, 1)], "", "'1.weight' is missing"),
        ([(200, 130, False)], "", "'0.bias' has no place"),
        ([(200, 130)], "a.safetensors", "'0.weight' is torch.float8_e4m3fn, and its scales are missing"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(folder, layers, file, message):
    model = nn.Sequential(*(nn.Linear(*sizes) for sizes in layers))
    before = bits(dict(model.state_dict()))
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load_into(model, folder / file)
    assert bits(dict(model.state_dict())) == before
