"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a free path, which takes the place of `path` if the block succeeds. A link is followed, and a mode kept."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}, since its folder does not exist")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"cannot replace {path}, which is no regular file")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
