import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import octavo
from octavo import Format, Recipe


def test_import_needs_no_framework():
    code = "import sys, octavo; octavo.Recipe(); assert not {'torch', 'jax', 'cuda'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(octavo.__file__).parents[1])


def test_formats_and_recipes_are_frozen_values():
    assert Format.named("fp8_tile") == Format(block=(128, 128)) != Format.named("fp8_block")
    assert len({Recipe.named("fp8_block"), Recipe(), Recipe(wgrad=("fp8_block", "fp8_tile"))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().fast_accumulation = True


@pytest.mark.parametrize(
    "change",
    [
        {"fast_accumulation": True},
        {"batch_invariant": True},
        {"attention": True},
        {"wgrad": (Format(), Format())},
        {"dgrad": ("fp8_tensor", "nvfp4")},
    ],
)
def test_key_holds_the_whole_recipe(change):
    recipe = dataclasses.replace(Recipe.named("fp8_block"), **change)
    assert Recipe.from_key(recipe.key) == recipe != Recipe()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Format.named("fp9"), ValueError, "fp8_block.*got 'fp9'"),
        (lambda: Format.named(8), TypeError, "format.*got int"),
        (lambda: Format(block=(1, 3)), ValueError, "block"),
        (lambda: Format(element="int8"), ValueError, "element"),
        (lambda: Recipe.named("fp8_tile"), ValueError, "fp8_block.*got 'fp8_tile'"),
        (lambda: Recipe.named(Format()), TypeError, "recipe.*got Format"),
        (lambda: Recipe(fprop=Format()), TypeError, "pair"),
        (lambda: Recipe(fprop=("fp8_tile", "fp8_tile")), ValueError, "each token"),
        (lambda: Format(block=(16, 32)), ValueError, "block"),
        (lambda: Format(scale="e5m2"), ValueError, "scale"),
        (lambda: Recipe(fprop=("fp8_tensor", "fp8_tensor"), batch_invariant=True), ValueError, "batch_invariant"),
        (lambda: Recipe(batch_invariant=True, attention=True), ValueError, "rules out attention"),
        (lambda: Recipe(batch_invariant="no"), TypeError, "batch_invariant"),
    ],
)
def test_bad_values_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_block_spelt_with_floats_is_the_same_format():
    format = Format("e4m3", (128.0, 128.0), "fp32")
    assert format.key == Format("e4m3", (128, 128), "fp32").key
    assert [type(length) for length in format.block] == [int, int]
