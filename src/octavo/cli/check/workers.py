"""The processes that compile for a check. They are forks of a server that has done their imports once."""

import multiprocessing
import os
import sys
import warnings
from multiprocessing.pool import Pool


def wanted() -> bool:
    """A host's ranks share their caches, and the compilers run only on Linux."""
    return sys.platform == "linux" and os.environ.get("LOCAL_RANK", "0") == "0"


def prepare() -> None:
    """Start the server, so that it imports while this process does."""
    if wanted():
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["octavo.cli.check.caches"])
        forkserver.ensure_running()


def pool(size: int) -> Pool:
    return multiprocessing.get_context("forkserver").Pool(size, warnings.simplefilter, ["ignore"])
