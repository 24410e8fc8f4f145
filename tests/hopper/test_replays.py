import gc

import pytest
import torch

from octavo.hopper import parts, replays
from octavo.torch import bridge
from tests.support import Target, assert_same, blocks, launches

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def served(monkeypatch):
    """Whether a graph did the work, for each call."""
    answers, replay = [], replays.Replays.replay
    monkeypatch.setattr(replays.Replays, "replay", lambda *given: answers.append(replay(*given)) or answers[-1])
    return answers


def scale(context, x, factor, out):
    context.replayed = True
    parts.place(context, [(x, 0, 0, factor)], out)


def test_a_graph_reads_new_values_and_serves_only_its_own_numbers(hopper_target, served):
    x, other, out, elsewhere = (hopper_target.randn(16, 16, dtype=torch.float32) for _ in range(4))
    for _ in range(5):
        bridge.launch(scale, x.normal_(), 2.0, out)
        assert_same(out, 2 * x)
    assert served == [False, False, False, True, True]
    calls = (other, 2.0, out), (x, 3.0, out), (x, 2.0, elsewhere), (x.mT, 2.0, out), (x[:8], 2.0, out[:8])
    for source, factor, target in calls:
        bridge.launch(scale, source, factor, target.zero_())
        assert_same(target, factor * source)
        assert not served[-1]


def test_keys_that_never_come_back_are_forgotten(hopper_target, served, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_KEYS", 4)
    x, out = (hopper_target.randn(4, 4, dtype=torch.float32) for _ in range(2))
    for factor in [1, 1, 1, 1, 2, 3, 4, 5, 1]:
        bridge.launch(scale, x, float(factor), out)
    assert [index for index, answer in enumerate(served) if answer] == [3]


@pytest.mark.gpu
def test_a_steady_step_is_replayed_on_any_stream_and_can_still_be_captured(served):
    if bridge.refusal(torch.device("cuda", 0)):
        pytest.skip("needs the Hopper kernels")
    case = blocks.feed_forward(Target("hopper", "cuda"), (2, 70), 136, 200)
    x, expected = case.inputs["x"], []
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for seed in range(8):
                x.normal_(generator=torch.Generator("cuda").manual_seed(7 - seed if expected[7:] else seed))
                expected.append({name: value.cpu() for name, value in case.step().items()})
        assert served[-2:] == [True, True]
    assert_same(expected[8:], expected[7::-1])

    source, out, graph = torch.ones(16, 16, device="cuda"), torch.ones(16, 16, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(4):
        bridge.launch(scale, source, 2.0, out)
    gc.collect()
    with torch.cuda.graph(graph):
        bridge.launch(scale, source, 2.0, out)
        # Octavo's own graphs may be collected at any time.
        launches.forget()
        gc.collect()
    source.normal_()
    graph.replay()
    assert_same(out, 2 * source)


def test_no_graph_is_made_while_the_caller_captures(hopper_target, served, monkeypatch):
    x, out = (hopper_target.randn(4, 4, dtype=torch.float32) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(bridge.locate(x.device)[0], "captures", lambda stream: True)
        patch.setattr(bridge.locate(x.device)[0], "graph", None)
        for _ in range(5):
            bridge.launch(scale, x, 2.0, out)
    for _ in range(2):
        bridge.launch(scale, x, 2.0, out)
    assert served == [False] * 6 + [True]
