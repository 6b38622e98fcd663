"""Processes that stay in one hccl group and run a test's function, each with its own rank."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# Ranks are forked from a server that has paid for these imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
    ]
)
PATIENCE = 200


def serve(rank, size, folder, pipe, environment, join):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", **environment)
    warnings.filterwarnings("ignore", "The watchdog timeout|barrier|.*is deprecated")
    if join:
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", f"file://{folder}/store", timedelta(seconds=60), size, rank)
    while task := pipe.recv():
        function, arguments = task
        torch.manual_seed(0)
        try:
            pipe.send((function(rank, size, *arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}:\n{traceback.format_exc()}"))


class Ranks:
    """`join=False` leaves the group to the test. They start again after a failure."""

    def __init__(self, size, join=True, **environment):
        self.size = size
        self._options = environment, join
        self._ranks = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = rank, self.size, self._folder.name, theirs, *self._options
            process = CONTEXT.Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def _stop(self):
        for process, pipe in self._ranks:
            process.kill()
            process.join()
            pipe.close()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def run(self, function, *arguments, dying=()):
        """The results of function(rank, size, *arguments), but for the ranks that are to die."""
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((function, arguments))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks) if rank not in dying}
        results = {}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), PATIENCE)
                assert ready, f"ranks {list(waiting.values())} hang"
                for pipe in ready:
                    results[waiting.pop(pipe)], failure = pipe.recv()
                    if failure:
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self._stop()
            raise
        return [results[rank] for rank in sorted(results)]


def scenarios(namespace):
    """Parametrizes a test with each function of a module that takes (rank, size)."""
    functions = [
        function
        for function in namespace.values()
        if hasattr(function, "__code__")
        and function.__code__.co_varnames[: function.__code__.co_argcount] == ("rank", "size")
    ]
    return pytest.mark.parametrize("scenario", functions, ids=lambda function: function.__name__)
