import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.formats import SCALES
from octavo.torch import codes
from octavo.torch.ops.quantize.factors import scale_factor
from tests.support import assert_same


@pytest.mark.parametrize("rule", SCALES)
@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_the_factor_is_the_quantisers(reference_target, element, rule):
    amax = torch.tensor([0, 1e-20, 0.3, 6, 448, 449, 1e30, torch.inf, torch.nan], device=reference_target.device)
    format = Format(element, (None, None), rule)
    q = ot.quantize(amax[:, None, None], format)
    scales = q.tensor_scale if rule == "two_level" else codes.multipliers(q.scales)
    torch.testing.assert_close(
        scale_factor(amax, format).reciprocal(), scales.flatten(), rtol=0, atol=0, equal_nan=True
    )


def test_margin_and_previous_factors_eager_and_compiled(fresh_compiler):
    amax = torch.tensor([0, 7, torch.inf, torch.nan])
    for function in (scale_factor, torch.compile(scale_factor, fullgraph=True, backend="aot_eager")):
        assert_same(function(amax, margin=2, previous=torch.full((4,), 3.0)), torch.tensor([3.0, 16, 3, 3]))
    assert_same(scale_factor(amax[1]), torch.tensor(64.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"margin": -1}, "margin must be from 0"), ({"previous": torch.ones(2)}, "previous must have shape")],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        scale_factor(torch.ones(3), **options)
