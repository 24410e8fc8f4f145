"""The manual's examples run, in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import octavo
import octavo.torch as ot

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
REFERENCE = [
    *(DOCS / f"{name}.md" for name in ("api", "formats", "recipes", "gemm", "inspect", "transformer-engine")),
    *(DOCS / f"{name}.md" for name in ("convert", "checkpoints")),
    *sorted(DOCS.glob("ops/*.md")),
]
# A comment that starts with "python" makes the tensors that an example takes for granted.
CODE = re.compile(r"^```python\n(.*?)^```$|^<!-- python\n(.*?)^-->$", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.stem)
def test_examples_run(page):
    names, blocks = {"torch": torch, "octavo": octavo, "ot": ot}, CODE.findall(page.read_text())
    assert blocks
    for shown, hidden in blocks:
        exec(shown or hidden, names)


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in DOCS.rglob("*.md"))))
    assert {*octavo.__all__, *ot.__all__} <= words


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")]), ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", CODE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
