import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import octavo.torch as ot
from octavo.torch.nn import caching
from tests.support import assert_same
from tests.support.layers import Model, model_step


@pytest.fixture
def copies(monkeypatch):
    """Weak references to the data of every copy that `cached_weights` makes."""
    made = []

    def quantize(*args, **options):
        q = ot.quantize(*args, **options)
        made.append(weakref.ref(q.data))
        return q

    monkeypatch.setattr(caching, "quantize", quantize)
    return made


@pytest.mark.parametrize("activation", ["swiglu", lambda h: F.glu(h)], ids=["fused", "callable"])
def test_copies_are_used_and_change_no_bit(target, activation):
    model = Model(target.device)
    model.moe.experts.activation = activation
    inputs = model.inputs(40)
    expected = model_step(model, *inputs)
    with ot.cached_weights(model):
        # A write through `.data` is invisible, so only a layer that reads its weight again would notice.
        for weight in (model.linear.weight, model.grouped.weight, *(p for p in model.moe.parameters() if p.ndim == 3)):
            weight.data.zero_()
        assert_same(model_step(model, *inputs), expected)


def test_nested_blocks_quantise_once_and_an_exception_frees_all(copies):
    model = Model("cpu")
    with pytest.raises(KeyError), ot.cached_weights(model):
        with ot.cached_weights(model.moe):
            y = model(*model.inputs(9))
            y.sum().backward()
        assert len(copies) == 4 and all(data() is not None for data in copies)
        raise KeyError
    assert all(data() is None for data in copies)


def test_unquantised_modules_get_no_copy(copies):
    with ot.cached_weights(Model("cpu", recipe=None)):
        assert not copies


def test_copies_reach_no_checkpoint_or_clone():
    model = Model("cpu")
    inputs, keys, size = model.inputs(9), model.state_dict().keys(), len(pickle.dumps(model))
    with ot.cached_weights(model):
        assert model.state_dict().keys() == keys and len(pickle.dumps(model)) == size
        clone = copy.deepcopy(model)
        torch.nn.init.zeros_(clone.grouped.weight), torch.nn.init.zeros_(clone.grouped.bias)
        assert not clone(*inputs).any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: torch.nn.init.ones_(layer.weight),
        lambda layer: layer.load_state_dict(layer.state_dict()),
        lambda layer: layer.half(),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight * 2)),
        lambda layer: torch.optim.AdamW(layer.parameters(), fused=True).step(),
    ],
    ids=["in_place", "load", "cast", "replace", "fused_step"],
)
def test_a_stale_copy_is_never_used(fresh_compiler, change, compiled):
    layer, x = ot.Linear(16, 8), torch.randn(4, 16)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with ot.cached_weights(layer):
        call(x).sum().backward()
        change(layer)
        with pytest.raises(RuntimeError, match="changed inside cached_weights"):
            call(x)
    assert_same(layer(x), ot.linear(x, layer.weight, layer.bias))
