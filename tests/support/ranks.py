"""Ranks as real processes, over gloo on loopback.

`world.run(function, *arguments)` calls a test file's top-level function on every rank, and returns their results.
"""

import datetime
import functools
import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

# Ranks are forks of a server that has imported PyTorch, and so start at once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "pytest", "octavo.torch.distributed"])
# In seconds. It is spent only on a hang, so it is far above what a loaded machine needs.
PATIENCE = 300


def start_server():
    # The server is not given this process's path, and would import whichever Octavo is installed.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


class RankError(Exception):
    """A rank raised, died or took too long."""


class World:
    """`size` processes in one group, whose collectives give up after `timeout` seconds."""

    def __init__(self, size, timeout=PATIENCE, environment=None):
        self.size, self.folder, self.pipes, self.processes = size, tempfile.TemporaryDirectory(), [], []
        start_server()
        for rank in range(size):
            ours, theirs = _PROCESSES.Pipe()
            arguments = theirs, rank, size, self.folder.name, timeout, environment or {}
            self.processes.append(_PROCESSES.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    @property
    def alive(self):
        return bool(self.processes)

    def run(self, function, *arguments, timeout=2 * PATIENCE, **keywords):
        """Return each rank's result. A failure ends the world, since its ranks may be out of step."""
        outcomes = self.outcomes(function, *arguments, timeout=timeout, patient=False, **keywords)
        failures = [f"rank {rank}: {x}" for rank, x in enumerate(outcomes) if isinstance(x, RankError)]
        if failures:
            self.close()
            raise RankError("\n".join(failures))
        return outcomes

    def outcomes(self, function, *arguments, timeout=2 * PATIENCE, patient=True, **keywords):
        """Return each rank's result or `RankError`. Unless `patient`, the others get a second after one fails."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, arguments, keywords)))
        results, deadline = {}, time.monotonic() + timeout
        while ready := wait([pipe for pipe in self.pipes if pipe not in results], deadline - time.monotonic()):
            for pipe in ready:
                try:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[pipe] = RankError("died")
                if isinstance(results[pipe], RankError) and not patient:
                    deadline = min(deadline, time.monotonic() + 1)
            if len(results) == self.size:
                break
        return [results.get(pipe, RankError("did not finish")) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join(30)
        for pipe in self.pipes:
            pipe.close()
        self.processes, self.pipes = [], []
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@functools.cache
def _module(path):
    # pytest imports test files under names that another process cannot find.
    spec = importlib.util.spec_from_file_location("on_rank", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(pipe, rank, size, folder, timeout, environment):
    for name in ("OCTAVO_BACKEND", "OCTAVO_CHECK"):
        os.environ.pop(name, None)
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", RANKS_FOLDER=folder)
    torch.set_num_threads(1)
    store, limit = dist.FileStore(f"{folder}/store", size), datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    start = dict(os.environ)
    while True:
        try:
            path, name, arguments, keywords = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        torch.manual_seed(0)
        try:
            reply = pickle.dumps(getattr(_module(path), name)(*arguments, **keywords))
        except BaseException:
            reply = pickle.dumps(RankError(traceback.format_exc()))
        os.environ.clear()
        os.environ.update(start)
        pipe.send_bytes(reply)
