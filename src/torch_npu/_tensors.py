"""Small questions about tensors and storages that several modules ask."""

import torch

from torch_npu._compat import holds_device_memory


def is_tiled(tensor: torch.Tensor) -> bool:
    return holds_device_memory(tensor) and torch.ops.softnpu.is_tiled(tensor)


def logical_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """The buffer that views address. Of a tiled storage it is shorter than nbytes()."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor as it was before."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
