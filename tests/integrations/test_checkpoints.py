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
from octavo.integrations.checkpoints import CheckpointError, files
from tests.support import assert_same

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
    with pytest.raises(ValueError, match="'__metadata__' is safetensors' own"):
        checkpoints.save({"__metadata__": torch.ones(1)}, path)
    with pytest.raises(TypeError, match="cannot hold torch.complex128"):
        checkpoints.save({"x": torch.ones(1, dtype=torch.complex128)}, path)
    monkeypatch.setattr(files, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save({"x": torch.zeros(3)}, path)
    assert list(tmp_path.iterdir()) == [path]
    assert checkpoints.load(path)["x"].tolist() == [1, 1, 1]


def test_saving_again_keeps_a_private_file_private(tmp_path):
    (path := tmp_path / "q.safetensors").touch(0o600)
    checkpoints.save({"x": torch.ones(3)}, path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_one_file_comes_before_old_shards_and_hidden_twins_do_not_count(folder):
    checkpoints.save({"x": torch.ones(1)}, folder / "model.safetensors")
    assert list(checkpoints.load(folder)) == ["x"]
    (other := folder / "other").mkdir()
    (folder / "model.safetensors").rename(other / "weights.safetensors")
    (other / "._weights.safetensors").write_bytes(b"Mac OS X")
    assert list(checkpoints.load(other)) == ["x"]


def test_an_index_saved_on_windows_reads_the_same(folder):
    want = bits(checkpoints.load(folder))
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert bits(checkpoints.load(folder)) == want


def test_a_configuration_in_capitals_with_decimal_points_gives_the_blocks(tmp_path):
    stored = {"w": torch.ones(64, 128).to(torch.float8_e4m3fn), "w_scale_inv": torch.tensor([[2.0, 3.0]])}
    save_file(stored, tmp_path / "MODEL.safetensors")
    (tmp_path / "Config.JSON").write_text('{"quantization_config": {"weight_block_size": [64.0, 64.0]}}')
    assert checkpoints.load(tmp_path)["w"].dequantize()[0, 63:65].tolist() == [2, 3]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def scales(folder, tensors):
    save_file(tensors, folder / "b.safetensors")


def header(folder, text, length=None):
    (folder / "a.safetensors").write_bytes((length or len(text)).to_bytes(8, "little") + text.encode())


def index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def sparse(path):
    with path.open("wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)


def too_wide(folder):
    index(folder, {"w": "a.safetensors"})
    header(folder, json.dumps({"w": {"dtype": "U8", "shape": [0, 2**63], "data_offsets": [0, 0]}}))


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
        (lambda f: index(f, {"w": "sub/a.safetensors"}), "'w' must be in .* same folder"),
        (lambda f: index(f, {"0.bias": f"../{f.name}/a.safetensors"}), "'0.bias' must be in .* same folder"),
        (lambda f: index(f, {"0.bias": str(f / "a.safetensors")}), "'0.bias' must be in .* same folder"),
        (lambda f: torch.save({}, f / "a.safetensors"), "a.safetensors: .* pickles are never read"),
        (lambda f: (f / INDEX).write_text("[" * 10**5), "index.json is not valid JSON"),
        (lambda f: header(f, '{"w":' + "[" * 10**5), "a.safetensors: .*header"),
        (too_wide, "a.safetensors: tensor 'w' has a dtype or a shape"),
        (lambda f: header(f, "{}", 10**8 + 1), "a.safetensors: has a header of 100,000,001 bytes, and the limit"),
        (lambda f: sparse(f / INDEX), "index.json has 100,000,001 bytes, and the limit is 100,000,000"),
        (lambda f: sparse(f / "config.json"), "config.json has 100,000,001 bytes, and the limit"),
        (lambda f: index(f, {n: str(n) for n in range(10_001)}), "has 10,001 shards, and the limit is 10,000"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(folder)


def test_one_tensor_past_the_limit_is_neither_read_nor_written(folder, monkeypatch):
    monkeypatch.setattr(files, "MAX_TENSORS", 3)
    tensors = files.read(folder).tensors
    monkeypatch.setattr(files, "MAX_TENSORS", 2)
    assert len(checkpoints.load(folder / "a.safetensors")) == 2
    with pytest.raises(CheckpointError, match="index.json has 3 tensors, and the limit is 2"):
        checkpoints.load(folder)
    with pytest.raises(ValueError, match="may have 2 tensors, got 3"):
        checkpoints.save(tensors, folder / "c.safetensors")
    monkeypatch.setattr(files, "MAX_TENSORS", 1)
    with pytest.raises(CheckpointError, match="a.safetensors has 2 tensors, and the limit is 1"):
        checkpoints.load(folder / "a.safetensors")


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


def test_tied_weights_must_be_stored_once_or_alike(tmp_path):
    model, path = nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 2, bias=False)), tmp_path / "tied.safetensors"
    model[1].weight = model[0].weight
    for value, names in enumerate([["1.weight"], ["0.weight", "1.weight"]]):
        checkpoints.save(dict.fromkeys(names, torch.full((2, 3), float(value))), path)
        assert checkpoints.load_into(model, path)[0].weight.unique().tolist() == [value]
    checkpoints.save({"0.weight": torch.zeros(2, 3), "1.weight": torch.ones(2, 3)}, path)
    with pytest.raises(CheckpointError, match="'1.weight' differs from '0.weight', and the model ties"):
        checkpoints.load_into(model, path)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("recipe", [None, "fp8_delayed"])
def test_delayed_scaling_takes_the_stored_state_or_starts_afresh(tmp_path, recipe, device):
    source, x = ot.Linear(8, 8, recipe=recipe), torch.randn(4, 8)
    layer = ot.Linear(8, 8, recipe="fp8_delayed", device=device)
    for each in [source] if device == "meta" else [source, layer]:
        each(100 * x).sum().backward()
    checkpoints.save(source.state_dict(), tmp_path / "model.safetensors")
    source.recipe = "fp8_delayed"
    assert_same(checkpoints.load_into(layer, tmp_path)(x), source(x))


def test_extra_state_is_never_handed_to_a_module(tmp_path):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return torch.zeros(2)

    layer, path = Stateful(2, 2), tmp_path / "model.safetensors"
    checkpoints.save(layer.state_dict() | {"_extra_state": torch.empty(0)}, path)
    assert_same(checkpoints.load_into(Stateful(2, 2), path).weight, layer.weight)
    checkpoints.save(layer.state_dict(), path)
    with pytest.raises(CheckpointError, match="'_extra_state' has no place"):
        checkpoints.load_into(layer, path)


def test_packed_layers_refuse_delayed_scaling_before_any_layer_changes(folder):
    model = nn.Sequential(nn.Linear(4, 4), checkpoints.load_into(nn.Sequential(nn.Linear(200, 130)), folder))
    with pytest.raises(ValueError, match="weights of '1.0' are packed"):
        ot.convert(model, "fp8_delayed", lambda *_: True)
    assert type(model[0]) is nn.Linear


@pytest.fixture
def sharded(tmp_path):
    """Two published block FP8 weights, each whole in a shard of its own."""
    places = {}
    for name in "ab":
        tensors = {f"{name}.weight": torch.randn(8, 8).to(torch.float8_e4m3fn), f"{name}.bias": torch.ones(8)}
        tensors[f"{name}.weight_scale_inv"] = torch.full((1, 1), 0.3, dtype=torch.bfloat16)
        save_file(tensors, tmp_path / f"{name}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"{name}.safetensors")
    index(tmp_path, places)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("read", [checkpoints.load, lambda path: files.read(path).tensors])
def test_a_published_shard_that_is_saved_again_is_the_same_file(sharded, read):
    before = contents(sharded)
    checkpoints.save(read(sharded / "a.safetensors"), sharded / "a.safetensors")
    assert contents(sharded) == before


def test_a_shard_may_change_its_formats_and_the_folder_still_loads_whole(sharded):
    want, x = checkpoints.load(sharded), torch.randn(8, 8)
    for weight in (ot.quantize(x, "nvfp4"), ot.quantize(x, "fp8_tile"), x):
        shard = {"a.weight": weight, "a.bias": x[0], "a.new": x[1]}
        checkpoints.save(shard, sharded / "a.safetensors")
        got = checkpoints.load(sharded)
        assert {k: bits(v) for k, v in got.items()} == {k: bits(v) for k, v in (want | shard).items()}


def test_a_native_shard_opens_under_an_index_that_spells_it_as_published(sharded):
    want = checkpoints.load(sharded)
    checkpoints.save(checkpoints.load(sharded / "a.safetensors"), sharded / "native")
    (sharded / "native").replace(sharded / "a.safetensors")
    assert {k: bits(v) for k, v in checkpoints.load(sharded).items()} == {k: bits(v) for k, v in want.items()}


def test_a_save_that_would_break_the_folder_is_refused(folder):
    before, x = contents(folder), torch.ones(130, 200)
    with pytest.raises(ValueError, match="lists '0.bias' in a.safetensors, and it would be lost"):
        checkpoints.save({"0.weight": x}, folder / "a.safetensors")
    with pytest.raises(ValueError, match="has '0.weight', or a part of it, in b.safetensors"):
        checkpoints.save({"0.weight": ot.quantize(x, "mxfp8"), "0.bias": x[:, 0]}, folder / "a.safetensors")
    assert contents(folder) == before


@pytest.mark.parametrize("nested", [False, True])
def test_a_rotated_model_is_refused(folder, nested):
    config = {"quantization_config": {"transform_config": {"config_groups": {"R1": {}}}}}
    (folder / "config.json").write_text(json.dumps({"text_config": config} if nested else config))
    with pytest.raises(CheckpointError, match="config.json has a transform_config"):
        checkpoints.load_into(nn.Sequential(nn.Linear(200, 130)), folder)


@pytest.mark.parametrize("format", [None, "fp8_tile", "mxfp4", "nvfp4"])
def test_a_value_past_the_range_of_the_model_is_refused(tmp_path, format):
    def load(value):
        weight = torch.full((2, 32), value)
        checkpoints.save({"weight": ot.quantize(weight, format) if format else weight}, tmp_path / "w.safetensors")
        return checkpoints.load_into(nn.Linear(32, 2, bias=False, dtype=torch.float16), tmp_path)

    with pytest.raises(CheckpointError, match="'weight' has values that the model's torch.float16 cannot hold"):
        load(1e5)
    checkpoints.unpack(layer := load(49152.0))
    assert layer.weight.unique().tolist() == [49152]


def test_an_integer_buffer_takes_only_what_it_holds(tmp_path):
    model = nn.Module()
    model.register_buffer("ids", torch.zeros(1, dtype=torch.int32))
    checkpoints.save({"ids": torch.tensor([2**40])}, tmp_path / "w.safetensors")
    with pytest.raises(CheckpointError, match="torch.int32 cannot hold"):
        checkpoints.load_into(model, tmp_path)


def scheme(**weights):
    return {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8} | weights}}}


@pytest.mark.parametrize(
    ("settings", "shape", "block"),
    [
        ({}, (), (None, None)),
        ({"weight_block_size": None}, (1,), (None, None)),
        ({}, (192,), (1, None)),
        ({}, (2, 1, 2, 1), (128, 128)),
        (scheme(block_structure="64x64"), (3, 3), (64, 64)),
        (scheme(group_size=64.0), (192, 3), (1, 64)),
        (scheme(group_size=-1), (192, 1), (1, None)),
        ({}, (1, 192), "must have shape"),  # A scale for each column, of a square matrix.
        (scheme(block_structure=[96, 96]), (2, 2), "config.json: .* not supported"),  # The shape would fit 128.
    ],
)
def test_the_shape_of_the_scales_and_the_configuration_give_the_block(tmp_path, settings, shape, block):
    stored = {"w": torch.ones(192, 192).to(torch.float8_e4m3fn), "w_scale": torch.rand(shape)}
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    if isinstance(block, str):
        with pytest.raises(CheckpointError, match=block):
            checkpoints.load(tmp_path)
    else:
        q = checkpoints.load(tmp_path)["w"]
        assert (q.format.block, q.dequantize(torch.float32)[-1, -1]) == (block, stored["w_scale"].flatten()[-1])


def test_ordinary_scales_and_integer_weights_are_not_taken_for_quantised_floats(tmp_path):
    stored = {"a.weight": torch.ones(4, 32), "a.scale": torch.ones(4, 1), "a.weight_scale": torch.ones(4, 1)}
    stored |= {"b.weight": torch.ones(4, 16, dtype=torch.int8), "b.weight_scale": torch.ones(4, 1)}
    save_file(stored, tmp_path / "model.safetensors")
    assert {k: bits(v) for k, v in checkpoints.load(tmp_path).items()} == {k: bits(v) for k, v in stored.items()}
    with pytest.raises(CheckpointError, match="'b.weight' is torch.int8, and its scales are .* not supported"):
        checkpoints.load_into(nn.Linear(16, 4, False), tmp_path, rename={"b.weight": "weight"}.get)


def published_layer(folder, format, extra=None, metadata=None):
    """Store a weight as Model Optimizer does, at sizes that swizzling does not pad."""
    q = ot.quantize(torch.randn(128, 128), format)
    stored = {"weight": q.data.contiguous(), "weight_scale": q.scales.contiguous()} | (extra or {})
    if q.tensor_scale is not None:
        stored["weight_scale_2"] = q.tensor_scale.reshape(())
    save_file(stored, folder / "model.safetensors", metadata)
    return q


@pytest.mark.parametrize("format", ["fp8_tile", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("part", ["weight_zero_point", "weight_g_idx", "weight_global_scale"])
def test_a_part_that_would_change_a_weights_values_is_refused(tmp_path, format, part):
    published_layer(tmp_path, format, {part: torch.ones(1)})
    with pytest.raises(CheckpointError, match=f"'{part}' changes the values of 'weight'"):
        checkpoints.load(tmp_path)


def test_zeros_and_what_was_calibrated_for_activations_are_passed_over(tmp_path):
    names = ["input_scale", "input_zero_point", "output_scale", "attn.q_scale", "attn.kv_scale", "attn.k_global_scale"]
    extra = {name: torch.ones(1) for name in names} | {"weight_zero_point": torch.zeros(1).to(torch.float8_e4m3fn)}
    q = published_layer(tmp_path, "fp8_tile", extra)
    layer = checkpoints.load_into(nn.Linear(128, 128, bias=False), tmp_path, recipe=None)
    assert_same(layer(torch.eye(128)).T, q.dequantize())


@pytest.mark.parametrize("mark", ["_quantization_metadata", "quantization_config", "comfy_quant"])
def test_scales_that_may_be_swizzled_are_refused(tmp_path, mark):
    marked = {"extra": {mark: torch.zeros(1, dtype=torch.uint8)}} if mark == "comfy_quant" else {"metadata": {mark: ""}}
    for format in ("nvfp4", "mxfp8"):
        published_layer(tmp_path, format, **marked)
        with pytest.raises(CheckpointError, match=f"'weight_scale' may be swizzled, since '{mark}'"):
            checkpoints.load(tmp_path)
    q = published_layer(tmp_path, "fp8_tensor", **marked)
    assert_same(checkpoints.load(tmp_path)["weight"].dequantize(torch.float32), q.dequantize())


@pytest.mark.parametrize("name", ["qweight", "weight_packed"])
def test_packed_integers_are_named_as_another_format(tmp_path, name):
    save_file({name: torch.zeros(4, 4, dtype=torch.int32)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="'weight' is not stored; of quantised formats, Octavo reads FP8"):
        checkpoints.load_into(nn.Linear(32, 4, bias=False), tmp_path)
