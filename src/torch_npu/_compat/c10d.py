"""The private names of torch.distributed that the rest of the project reads."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def or_default(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    return c10d._get_default_group() if group is None else group


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """None if the group has none for the device, or this rank is not in it."""
    if not isinstance(group, dist.ProcessGroup) or device not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


def warn_if_outside(group: dist.ProcessGroup | None, call: str) -> bool:
    """Whether this rank is not in the group."""
    if outside := c10d._rank_not_in_group(group):
        c10d._warn_not_in_group(call)
    return outside


def groups_and_ranks() -> list[tuple[dist.ProcessGroup, list[int]]]:
    """Each group that this rank is in, with the global ranks of its members."""
    known = c10d._world.pg_group_ranks.items()
    return [(group, list(ranks)) for group, ranks in known if isinstance(group, dist.ProcessGroup)]


def premultiplied_sum(factor: float) -> dist.ReduceOp:
    return dist._make_nccl_premul_sum(factor)


def gloo_group(
    store: dist.Store, rank: int, size: int, devices: Iterable[Any], timeout: timedelta
) -> Any:
    """With one worker thread."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = list(devices)
    options._threads = 0  # sends and receives need no worker
    options._timeout = timeout
    options.global_ranks_in_group = list(range(size))
    return gloo(store, rank, size, options)
