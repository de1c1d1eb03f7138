"""Real processes, joined by gloo over loopback, that run one check after another."""

import functools
import multiprocessing.connection
import multiprocessing.forkserver
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm_parent"])
PATIENCE_SECONDS = 240

compiled = functools.partial(torch.compile, backend="fusewright", fullgraph=True)


def _serve(rank, size, folder, connection, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=PATIENCE_SECONDS)
    )
    while (task := connection.recv()) is not None:
        check, args, kwargs = task
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            connection.send((True, check(*args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class Ranks:
    """Calling it runs a function on every rank, and returns what each returned: None for one that has exited."""

    def __init__(self, size, new_folder):
        self.size, self._new_folder, self._processes, self._connections = size, new_folder, [], []

    def _start(self):
        # Not every Python hands its own search path to the server.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            multiprocessing.forkserver.ensure_running()
        folder = self._new_folder()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = rank, self.size, folder, theirs, dict(os.environ)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def __call__(self, check, *args, exits=(), **kwargs):
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send((check, args, kwargs))
            results = self._collect(exits)
        except BaseException:
            self.stop()
            raise
        if exits:
            self.stop()
        return results

    def _collect(self, exits):
        results = [None] * self.size
        waiting = {connection: rank for rank, connection in enumerate(self._connections) if rank not in exits}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
            assert ready, f"ranks {[*waiting.values()]} hang"
            rank = waiting.pop(ready[0])
            passed, results[rank] = ready[0].recv()
            assert passed, f"on rank {rank} of {self.size}:\n{results[rank]}"
        return results

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []
