"""The calls that only `hccl` has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import ReduceScatterOptions

from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._compat import c10d
from torch_npu._errors import ErrorCode, error_suffix

__all__ = ["is_hccl_available", "reinit_process_group"]

_NPU = torch.device("npu")


def _hccl_of(group: dist.ProcessGroup | None) -> Any:
    """The group's hccl backend, or None if it has none or this rank is not in it."""
    backend = c10d.backend_of(c10d.or_default(group), _NPU)
    return backend if isinstance(backend, ProcessGroupHCCL) else None


def is_hccl_available() -> bool:
    """Whether the backend is registered."""
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Drops the group's connections, which its next call makes anew. All of its ranks must."""
    group = c10d.or_default(group)
    if not rebuild_link:
        return None
    if backend := _hccl_of(group):
        backend._disconnect()
    return group


def _make_hccl_premul_sum(factor: float) -> dist.ReduceOp:
    """The reduction that multiplies each rank's term by `factor` and then sums."""
    if not isinstance(factor, int | float):
        raise TypeError(
            f"factor must be a number, but got {type(factor)}{error_suffix(ErrorCode.TYPE)}"
        )
    return c10d.premultiplied_sum(float(factor))


def _uneven(
    name: str,
    tensors: Sequence[torch.Tensor],
    group: dist.ProcessGroup | None,
    async_op: bool,
    start: Callable[[Any], dist.Work],
) -> dist.Work | None:
    if c10d.warn_if_outside(group, name):
        return None
    for tensor in tensors:
        if tensor.device.type != "npu":  # the card warns, and leaves the output as it was
            raise RuntimeError(
                f"{name}: Support for Tensors is limited to those of type npu, got one on "
                f"{tensor.device}{error_suffix(ErrorCode.PARAMETER)}"
            )
    if (backend := _hccl_of(group)) is None:
        raise RuntimeError(
            f"{name} needs a group with the hccl backend{error_suffix(ErrorCode.UNSUPPORTED)}"
        )
    work = start(backend)
    if async_op:
        return work
    work.wait()
    return None


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gives rank r the reduction of block r of the rows of `input`."""
    options = ReduceScatterOptions()
    options.reduceOp = op
    rows = [] if input_split_sizes is None else input_split_sizes
    return _uneven(
        "reduce_scatter_tensor_uneven",
        (output, input),
        group,
        async_op,
        lambda backend: backend.reduce_scatter_tensor_uneven(output, input, rows, options),
    )


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Fills block r of the rows of `output` with the input of rank r."""
    rows = [] if output_split_sizes is None else output_split_sizes
    return _uneven(
        "all_gather_into_tensor_uneven",
        (output, input),
        group,
        async_op,
        lambda backend: backend.all_gather_into_tensor_uneven(output, input, rows),
    )
