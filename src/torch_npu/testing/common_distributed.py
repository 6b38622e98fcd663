"""Helpers for tests that run on several devices."""

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_npu import npu

__all__ = ["TestSkip", "init_pg", "skipIfUnsupportMultiNPU", "with_comms"]

Test = Callable[..., Any]


class TestSkip(NamedTuple):
    """The status with which a rank exits to skip its test."""

    exit_code: int
    message: str


TestSkip.__test__ = False  # type: ignore[attr-defined]

TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Needs several NPUs"),
    **{f"multi-npu-{count}": TestSkip(75, f"Needs {count} NPUs") for count in range(1, 9)},
    "hccl": TestSkip(76, "Needs the hccl backend"),
    "known_issues": TestSkip(77, "Skipped for a known issue"),
}


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Test], Test]:
    """Skips a test, when it runs, if there are fewer devices."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not npu.is_available() or npu.device_count() < npu_number_needed:
                raise unittest.SkipTest(f"Needs {npu_number_needed} NPUs")
            return test(*args, **kwargs)

        return run

    return decorate


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://"
) -> None:
    """Joins the default group through a file. With hccl, it selects device `rank`."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} is not supported: use hccl or gloo")
    if backend == "hccl":
        if npu.device_count() < world_size:
            raise RuntimeError(f"Needs {world_size} NPUs, but there are {npu.device_count()}")
        npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: Test) -> Test:
    """Runs a method of a multi-process test case inside the default group."""

    @functools.wraps(func)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        on_npu = npu.device_count() >= self.world_size
        init_pg("hccl" if on_npu else "gloo", self.world_size, self.rank, self.file_name)
        npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return run


@contextlib.contextmanager
def _dynamo_dist_per_rank_init(rank: int, world_size: int, init_pg_: bool = True) -> Iterator[None]:
    """A context with device `rank`, a fresh Dynamo, and an hccl group on localhost:6789."""
    from torch_npu._compat.compiler import counters

    def reset() -> None:
        torch.compiler.reset()
        counters.clear()

    npu.set_device(rank)
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="6789")
    if init_pg_:
        dist.init_process_group("hccl", rank=rank, world_size=world_size)
    reset()
    try:
        yield
    finally:
        reset()
        if init_pg_:
            dist.destroy_process_group()
