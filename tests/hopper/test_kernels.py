"""Compile the kernels for sm_90a, which needs no GPU, and read the assembler's report."""

import itertools
import os
import re

import pytest

from octavo.hopper import compiler, groups, quantize
from tests.emulator import EmulatedDevice, KernelFault
from tests.hopper.variants import variants

pytest.importorskip("cuda.bindings.nvrtc")

_NO_SPILLS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
# The assembler reports serialised MMAs and an ignored setmaxnreg as mere information, so any other line is a fault.
_ROUTINE = re.compile(
    rf"(ptxas (info|\s*\.)\s*:?)?\s*(\d+ bytes gmem.*|Compiling entry function .*|Function properties for \w+"
    rf"|{_NO_SPILLS}|Used \d+ registers.*|Compile time = .*|)"
)


def complaints(report):
    return [line for line in report.splitlines() if not _ROUTINE.fullmatch(line)]


def covering(kernels):
    """Return a few kernels among which every two template arguments that can meet do so."""
    uncovered = {
        k: set(itertools.combinations(enumerate(re.findall(r"[\w<]+", k.type)), 2)) | {k.name} for k in kernels
    }
    chosen = []
    while uncovered:
        best = max(uncovered, key=lambda kernel: len(uncovered[kernel]))
        covered = uncovered.pop(best)
        uncovered = {kernel: rest for kernel, pairs in uncovered.items() if (rest := pairs - covered)}
        chosen.append(best)
    return chosen


COMPILED = variants() if os.environ.get("OCTAVO_TEST_ALL_KERNELS") else covering(variants())


@pytest.mark.parametrize("kernel", COMPILED, ids=lambda kernel: kernel.type.replace(" ", ""))
def test_compiles_with_no_spill_or_warning(kernel):
    cubin, report = compiler.build(kernel)
    assert cubin.startswith(b"\x7fELF")
    assert _NO_SPILLS in report and not complaints(report), report


def test_a_spill_is_noticed():
    cramped = quantize.kernel("f32", "PER_LINE", "PER_LINE", False, False)._replace(ctas_per_sm=8)
    assert any("spill" in line for line in complaints(compiler.build(cramped).report))


def test_a_compile_error_names_the_kernel_and_its_cause():
    with pytest.raises(RuntimeError, match=r"(?s)Missing did not compile.*undefined"):
        compiler.build(groups.PLAN._replace(type="Missing"))


def test_the_emulator_refuses_an_unlisted_kernel():
    with pytest.raises(KernelFault, match="variants"):
        EmulatedDevice().bind([(groups.PLAN._replace(ctas_per_sm=2), 1, b"")], 0)()
