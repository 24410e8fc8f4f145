"""Compile the kernels for sm_90a, which needs no GPU, and read the assembler's report and its code."""

import itertools
import os
import re

import pytest

from octavo.hopper import compiler, groups, quantize
from tests.emulator import EmulatedDevice, KernelFault
from tests.hopper import machine_code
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
def test_compiles_with_no_spill_warning_or_early_release(kernel, tmp_path):
    cubin, report = compiler.build(kernel)
    assert cubin.startswith(b"\x7fELF")
    assert _NO_SPILLS in report and not complaints(report), report
    if kernel.type.startswith("Gemm<"):
        # The math warps, both loaders and the storer each take tiles from the queue. A batch of weights has four reads.
        releases = 4 + 4 * ("RaggedAhead" in kernel.type)
        assert machine_code.loads_unfinished_at_release(machine_code.instructions(cubin, tmp_path)) == [[]] * releases


def test_an_early_release_is_noticed(monkeypatch, tmp_path):
    headers = compiler._headers()
    hasty = re.sub(
        rb"if \(tile.is_none\(\)\) return false;(.*?)return true;",
        rb"\1return tile.flags >= 0;",
        headers[b"schedulers.cuh"],
        flags=re.DOTALL,
    )
    monkeypatch.setattr(compiler, "_headers", lambda: headers | {b"schedulers.cuh": hasty})
    cubin, _ = compiler.build(next(kernel for kernel in COMPILED if kernel.header == "gemm.cuh"))
    assert any(machine_code.loads_unfinished_at_release(machine_code.instructions(cubin, tmp_path)))


def test_a_spill_is_noticed():
    cramped = quantize.kernel("f32", "PER_LINE", "PER_LINE", False, False)._replace(ctas_per_sm=8)
    assert any("spill" in line for line in complaints(compiler.build(cramped).report))


def test_a_compile_error_names_the_kernel_and_its_cause():
    with pytest.raises(RuntimeError, match=r"(?s)Missing did not compile.*undefined"):
        compiler.build(groups.PLAN._replace(type="Missing"))


def test_the_emulator_refuses_an_unlisted_kernel():
    with pytest.raises(KernelFault, match="variants"):
        EmulatedDevice().launcher(groups.PLAN._replace(ctas_per_sm=2), b"")(1, 0)
