import pytest
import torch

from octavo.torch.ops.linear import history
from tests.support import assert_same


@pytest.mark.parametrize(("length", "newest"), [(1, False), (5, True), (1024, False), (2500, False)])
def test_the_kernel_updates_as_the_definition_does(triton_target, length, newest):
    from octavo.torch.ops.linear import history_triton

    device, limits = triton_target.device, (448.0, 224.0, 57344.0)
    amax = torch.tensor([[0.3, 0, 7], [torch.nan, 1e-44, 2], [torch.inf, 0.5, 0.01]], device=device)
    state = torch.rand(3, 3, device=device).mT, torch.rand(length, 3, 3, device=device).permute(1, 2, 0)
    state[1][..., -1] = 100
    expected = [buffer.clone() for buffer in state]
    history.update(*expected, amax[:2], amax[2], limits, newest)
    history_triton.update(*state, amax[:2], amax[2], limits, newest)
    assert_same(list(state), expected)
