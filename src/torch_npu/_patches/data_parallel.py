"""nn.DataParallel and torch.nn.parallel.comm, whose primitives PyTorch has for CUDA alone."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu import npu

Streams = Sequence[torch.Stream | None] | None


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index == -1 else torch.device("npu", index)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    _check_sizes("broadcast", out, [tensor.shape] * len(out))
    return [each.copy_(tensor) for each in out]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _buffer_size: int
) -> list[list[Tensor]]:
    """A copy costs no launch here, so there is nothing to gain by joining them."""
    for tensor in tensors:
        if tensor.device != _device(devices[0]):
            raise RuntimeError(
                f"All tensors must be on devices[0]: {devices[0]}, but one is on {tensor.device}"
            )
    return [[tensor.to(_device(index)) for tensor in tensors] for index in devices]


def _on_stream(streams: Streams, position: int, device: torch.device) -> npu.StreamContext:
    stream = streams[position] if streams and position < len(streams) else None
    if stream is not None and stream.device != device:
        raise RuntimeError(
            f"Expected the device associated with the stream at index {position} "
            f"({stream.device}) to match the device supplied at that index ({device})"
        )
    return npu.stream(stream)


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Streams
) -> list[Tensor]:
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError(
            f"Expected devices and chunk_sizes to be of same length, but got {devices} and {sizes}"
        )
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    results = []
    for position, chunk in enumerate(chunks):
        with _on_stream(streams, position, _device(devices[position])):
            results.append(chunk.to(_device(devices[position])))
    return results


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Streams) -> list[Tensor]:
    chunks = tensor.split([each.size(dim) for each in out], dim)
    _check_sizes("scatter", out, [chunk.shape for chunk in chunks])
    for position, chunk in enumerate(chunks):
        with _on_stream(streams, position, out[position].device):
            out[position].copy_(chunk)
    return list(out)


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    whole = _gather(tensors, dim, out.get_device())
    _check_sizes("gather", [out], [whole.shape])
    return out.copy_(whole)


def _check_sizes(call: str, out: Sequence[Tensor], wanted: Sequence[torch.Size]) -> None:
    for tensor, sizes in zip(out, wanted, strict=True):
        if tensor.shape != sizes:
            raise RuntimeError(
                f"{call}: expected an output of sizes {list(sizes)}, but got {list(tensor.shape)}"
            )


def _indices_mean_npu() -> bool:
    return torch._utils._get_available_device_type() == "npu"


def _on_npu(ours: Callable[..., Any], cudas: Callable[..., Any] | None) -> Callable[..., Any]:
    return lambda *args: (ours if cudas is None or _indices_mean_npu() else cudas)(*args)


def _keeping_autocast(apply: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch hands the replicas' threads the autocast state of CUDA, whatever their device."""

    @functools.wraps(apply)
    def parallel_apply(modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("npu"):
            dtype = torch.get_autocast_dtype("npu")
            modules = [torch.autocast("npu", dtype)(module) for module in modules]
        return apply(modules, *args, **kwargs)

    return parallel_apply


def install(parallel: Any = torch.nn.parallel) -> None:
    for ours in (
        *(_broadcast, _broadcast_out, _broadcast_coalesced),
        *(_scatter, _scatter_out, _gather, _gather_out),
    ):
        setattr(torch._C, ours.__name__, _on_npu(ours, getattr(torch._C, ours.__name__, None)))

    # Asking would warn that PyTorch has no NCCL, and transfer_to_npu would make it say yes.
    has_nccl = parallel.comm.nccl.is_available
    parallel.comm.nccl.is_available = lambda tensors: (
        not any(tensor.device.type == "npu" for tensor in tensors) and has_nccl(tensors)
    )

    apply = _keeping_autocast(parallel.parallel_apply)
    for name in ("", ".parallel_apply", ".data_parallel"):
        vars(sys.modules[f"torch.nn.parallel{name}"])["parallel_apply"] = apply
