"""Empty groups, spare rows and skipped slots, in memory that held NaN, in every recipe."""

import math

import pytest
import torch

import octavo.torch as ot
from octavo.formats import FORMATS
from tests.support import assert_near, assert_same, gemms, moved, oracle, step
from tests.support.formats import assert_same_buffers
from tests.support.layers import mild_inputs, mlp_inputs, moe_inputs
from tests.support.recipes import SEQUENCES, check_linear, everywhere, layer, nearest, operands, options, run, states

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("dirty")]


@everywhere()
def test_idle_groups_get_gradients_of_exactly_zero(target, recipe):
    got = check_linear(target, recipe, *mild_inputs(target, 128, 128, 64, [0, 37, 0, 91, 0]))
    assert not got["weight"][::2].any() and not got["bias"][::2].any()


@pytest.mark.timeout(120)
@everywhere(emulated=["fp8_block"], reference=SEQUENCES)
def test_backward_ends_wherever_the_empty_group_is(target, recipe):
    inputs, dy = mild_inputs(target, 128, 256, 256, [64, 0, 8, 56], bias=False)
    checked = []
    for turn in range(20 if target.device == "cuda" else 4):
        if turn < 4:
            checked.append(check_linear(target, recipe, inputs, dy))
        else:
            assert_same(run(nearest(recipe), inputs, dy), checked[turn % 4])
        inputs["group_sizes"].copy_(inputs["group_sizes"].roll(1))


@everywhere()
@pytest.mark.parametrize("function", ["grouped_linear", "grouped_mlp"])
def test_spare_rows_come_out_as_zeros_and_nan_in_them_changes_no_bit(target, recipe, function):
    if function == "grouped_linear":
        inputs, dy = mild_inputs(target, 256, 128, 32, [50, 70])
    else:
        inputs, dy = mlp_inputs(target, [50, 70], 256, hidden=128, width=32)
        inputs["row_weights"][120:] = 0
    passes = []
    for spare in (0, math.nan, math.nan)[: 2 if target == ("hopper", "cpu") else 3]:
        inputs["x"][120:] = dy[120:] = spare
        given = options(recipe, inputs)
        torch.manual_seed(1)
        got = step(layer, inputs | given, dy)
        assert not any(got[name][120:].any() for name in got.keys() & {"y", "x", "row_weights"})
        passes.append((got, [state.state_dict() for state in states(given)]))
    assert_same(passes[1:], passes[:-1])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_nan_in_spare_rows_changes_no_scale(target, format, axis):
    x, sizes, copies = target.uneven(256, 128), target.ints([50, 70]), []
    for spare in (0, math.nan):
        x[120:] = spare
        copies.append(ot.quantize(x, format, axis, sizes))
    assert_same_buffers(*copies)


@everywhere(emulated=[*SEQUENCES, "mxfp4"])
def test_an_idle_groups_part_of_a_buffer_is_zeroed_or_kept(target, recipe):
    gemm = gemms.make(target, "ragged_k", operands(recipe, "wgrad"), [16, 0, 16], 32, 64, 64)
    for beta, idle in ((0, 0), (1, 7)):
        assert (gemm.check(out=torch.full((3, 64, 64), 7.0, device=target.device), beta=beta)[1] == idle).all()


@everywhere(emulated=SEQUENCES)
def test_no_token_routed_gives_zeros_that_stay_in_the_graph(target, recipe):
    inputs, dy = moe_inputs(target, 8, 64, 40)
    inputs["expert_ids"].fill_(-1)
    got = run(recipe, inputs, dy)
    assert got["y"].shape == (8, 64) and not any(value.any() for value in got.values())


@everywhere(emulated=[*SEQUENCES, "nvfp4"])
def test_skipped_slots_add_nothing_and_get_no_gradient(target, recipe):
    inputs, dy = moe_inputs(target, 3, 64, 40, 3)
    inputs["expert_ids"] = target.ints([[0, -1], [-1, -1], [2, 1]])
    skipped, exact = inputs["expert_ids"] < 0, oracle.moe(**moved(inputs, "cpu", torch.float64))
    inputs["x"][1] = dy[1] = inputs["expert_weights"][skipped] = math.nan
    got = run(recipe, inputs, dy)
    assert_same(got["expert_weights"] == 0, skipped)
    assert all(value.isfinite().all() for value in got.values()) and not got["x"][1].any()
    # Two quantised GEMMs, with one or three bits of mantissa.
    error = 0.4 if recipe in ("mxfp4", "nvfp4") else 0.1
    assert_near({"y": got["y"]}, {"y": exact}, error, error)


@pytest.mark.parametrize("width", [96, pytest.param(2880, marks=pytest.mark.gpu)])
@everywhere(["mxfp8", "mxfp4", "nvfp4"])
def test_what_pads_the_scales_never_reaches_a_product(target, recipe, width):
    if width > 96 and target.device == "cpu":
        pytest.skip("too large for a CPU")
    check_linear(target, recipe, *mild_inputs(target, 64, width, width, [23, 41], bias=False))
