"""The processes that compile for a check. They are forks of a server that has done their imports once."""

import multiprocessing
import os
import sys
import warnings
from multiprocessing.pool import Pool


def wanted() -> bool:
    """A host's ranks share their caches, and the compilers run only on Linux."""
    return sys.platform == "linux" and os.environ.get("LOCAL_RANK", "0") == "0"


def start_server() -> bool:
    """Return whether it runs. It imports while this process goes on."""
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["octavo.cli.check.caches"])
    try:
        forkserver.ensure_running()
    except OSError:  # Its socket lies under TMPDIR, and a socket's path has at most 107 bytes.
        return False
    return True


def pool(size: int) -> Pool:
    context = multiprocessing.get_context("forkserver" if start_server() else "spawn")
    return context.Pool(size, warnings.simplefilter, ["ignore"])
