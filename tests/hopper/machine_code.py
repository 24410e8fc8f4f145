"""Reads a compiled kernel's instructions, with the disassembler that comes with Triton."""

import re
import subprocess
from typing import NamedTuple

import pytest

# An instruction is two words. The second says, from bit 46, which of six counters tracks it until its result has come,
# and from bit 52, which counters it waits for.
_INSTRUCTION = re.compile(r"\*/\s+([^;\n]*?)\s*;\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/")


class Instruction(NamedTuple):
    text: str
    counter: int
    awaited: int
    """A bit for each counter."""


def instructions(cubin, folder):
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    command = [pytest.importorskip("triton").knobs.nvidia.nvdisasm.path, "--print-code", "-hex", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [
        Instruction(text, int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63)
        for text, word in _INSTRUCTION.findall(listing)
    ]


def loads_unfinished_at_release(code):
    """Return, for each slot that a warp reads and at once releases to the cluster, the loads that it has not awaited.

    That leaves out the stages, which are released after their MMAs.
    """
    loads, unfinished, found = 0, None, []
    for instruction in code:
        if "TRYWAIT" in instruction.text:
            loads, unfinished = 0, []
        elif unfinished is None or "WARPGROUP" in instruction.text:
            unfinished = None
        else:
            unfinished = [load for load in unfinished if not instruction.awaited >> load.counter & 1]
            if instruction.text.startswith("LDS"):
                # Loads finish in order, so the assembler may give one no counter, and wait for the next.
                unfinished = [x._replace(counter=instruction.counter) if x.counter == 7 else x for x in unfinished]
                loads, unfinished = loads + 1, [*unfinished, instruction]
            elif "SYNCS.ARRIVE.TRANS64.RED.A1T0" in instruction.text:
                found += [[load.text for load in unfinished]] * bool(loads)
                unfinished = None
    return found
