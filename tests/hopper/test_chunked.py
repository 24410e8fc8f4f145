"""The GEMM that waits on, or raises, a flag for each chunk."""

import threading
import time

import pytest
import torch

import octavo.torch as ot
from octavo.torch.distributed import atomic, chunks
from octavo.torch.distributed.schedules import Product
from octavo.torch.ops.gemm.reference import Options
from tests.emulator import KernelFault
from tests.support.sharded_gemms import operand

SIZES, ORDER, N, K = [130, 0, 300, 17], [2, 1, 0, 3], 264, 272
BLOCKS = "fp8_block", "fp8_tile"
OTHERS = [pytest.param(pair, marks=pytest.mark.slow) for pair in [("fp8_tile", "fp8_block"), ("fp8_tensor", "fp8_row")]]
FORMATS = pytest.mark.parametrize(
    "formats", [BLOCKS, *OTHERS, pytest.param((None, None), marks=pytest.mark.slow)], ids=str
)


def draw(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def incoming(device, formats=BLOCKS):
    """Returns the chunks as a stack, their slots, a product, and what a plain GEMM for each chunk gives."""
    parts = [operand(draw(device, size, K), formats[0], -1) for size in SIZES]
    b, packets = operand(draw(device, N, K), formats[1], -1).mT, [chunks.Packet(part, max(SIZES)) for part in parts]
    slots = torch.full((len(SIZES), packets[0].size), 255, dtype=torch.uint8, device=device)
    for packet, slot in zip(packets, slots, strict=True):
        packet.write(slot)
    expected = torch.cat([ot.gemm(part, b, max_sms=4) for part in parts])
    product = Product(b, torch.full_like(expected, torch.nan), Options(max_sms=4))
    return packets[0].view(slots, max(SIZES)), slots, product, expected


@FORMATS
def test_with_its_flags_raised_it_gives_the_plain_gemms_bits(hopper_target, formats):
    a, _, product, expected = incoming(hopper_target.device, formats)
    flags = atomic.new_flags(len(SIZES), a.device)
    flags[0] = flags[3] = 1
    atomic.multiply(a, product, flags, SIZES, ORDER, True, 5.0)
    assert torch.equal(product.out, expected)


@FORMATS
def test_it_raises_the_flag_of_each_chunk_that_has_rows(hopper_target, formats):
    device = hopper_target.device
    a, b = operand(draw(device, sum(SIZES), K), formats[0], -1), operand(draw(device, N, K), formats[1], -1).mT
    expected, flags = ot.gemm(a, b, max_sms=4), atomic.new_flags(len(SIZES), a.device)
    product = Product(b, torch.full_like(expected, torch.nan), Options(max_sms=4))
    atomic.multiply(a, product, flags, SIZES, ORDER, False, 5.0)
    assert flags[: len(SIZES)].tolist() == [1, 0, 1, 1]
    atomic.wait(flags, 3, 5.0)
    assert torch.equal(product.out, expected)


@pytest.fixture
def emulated(hopper_target):
    if hopper_target.device != "cpu":
        pytest.skip("needs a host thread to act as the other stream, and a device that survives a fault")


def test_a_chunk_is_not_read_before_its_flag(emulated):
    a, slots, product, expected = incoming("cpu")
    flags, late = atomic.new_flags(len(SIZES), a.device), slots.clone()
    # The first run compiles, so that the second is well under way when its chunks come.
    atomic.multiply(a, product, flags + 1, SIZES, ORDER, True, 30.0)
    slots[0] = slots[3] = 255
    product.out.fill_(torch.nan)

    def deliver():
        for chunk in (0, 3):
            time.sleep(0.5)
            slots[chunk] = late[chunk]
            flags[chunk] = 1

    thread = threading.Thread(target=deliver, daemon=True)
    thread.start()
    atomic.multiply(a, product, flags, SIZES, ORDER, True, 30.0)
    thread.join()
    assert torch.equal(product.out, expected)


def test_a_flag_that_never_comes_is_an_error(emulated):
    a, _, product, _ = incoming("cpu")
    flags = atomic.new_flags(len(SIZES), a.device)
    flags[0] = 1
    with pytest.raises(KernelFault, match="timed out"):
        atomic.multiply(a, product, flags, SIZES, ORDER, True, 0.05)
    assert product.out[-17:].isnan().all()
    with pytest.raises(KernelFault, match="timed out"):
        atomic.wait(flags, 3, 0.05)
