"""Octavo as users get it: installed into a new environment, and run far from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from octavo.cli.version import __version__

ROOT = Path(__file__).parents[1]
FRAMEWORKS = "torch", "jax", "numpy", "triton", "cuda"
STEP = """
import sys, torch, octavo.torch as ot
assert ot.__file__.startswith(sys.prefix), ot.__file__
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
moe, x = ot.MoE(4, 128, 128, 2, device=device), torch.randn(64, 128, device=device)
optimizer, before = torch.optim.SGD(moe.parameters(), lr=10), moe(x).square().mean()
before.backward()
optimizer.step()
assert moe(x).square().mean() < before
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_octavo_and_its_recipes_import_no_framework():
    program = f"import sys; sys.modules.update(dict.fromkeys({FRAMEWORKS})); import octavo, octavo.cli"
    program += "; from octavo.compat.transformer_engine.common import recipe; recipe.DelayedScaling()"
    assert run(sys.executable, "-c", f"{program}; print(octavo.__file__)", cwd=ROOT / "src").startswith(str(ROOT))


def from_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    return folder / f"octavo-{__version__}-py3-none-any.whl"


def from_git(folder):
    """A repository of the tree as it is, which need not be committed, or in git at all."""
    shutil.copytree(ROOT / "src", folder / "repo" / "src")
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder / "repo")
    settings = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], ["commit", "--message=Octavo"]):
        run("git", *settings, *arguments, cwd=folder / "repo")
    return f"git+{(folder / 'repo').as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_copy_runs(source, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    python, octavo = home / "bin" / "python", home / "bin" / "octavo"
    run(sys.executable, "-m", "pip", "--python", python, "install", source(tmp_path), cwd=tmp_path)
    packages = Path(run(python, "-c", "import octavo; print(octavo.__path__[0])", cwd=tmp_path).strip()).parent
    assert sorted(path.name for path in packages.iterdir()) == ["octavo", f"octavo-{__version__}.dist-info"]

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*.*") if "__pycache__" not in path.parts}

    # The kernels' sources are no Python files, and only a GPU would miss them.
    assert files(packages / "octavo") == files(ROOT / "src" / "octavo")
    assert run(octavo, "--version", cwd=tmp_path) == f"octavo {__version__}\n"
    assert "PyTorch is not installed" in run(octavo, "info", cwd=tmp_path)

    # This lends it our PyTorch. Python reads no .pth file in a folder added so, which keeps an editable Octavo out.
    (packages / "borrowed.pth").write_text("\n".join(map(sysconfig.get_path, ("purelib", "platlib"))))
    run(python, "-c", STEP, cwd=tmp_path)
    assert "fp8_block" in run(octavo, "info", cwd=tmp_path)
