"""What checkpoints from early releases of upstream name."""

from typing import Any

import torch

from torch_npu._compat import rebuild_tensor, set_tensor_metadata
from torch_npu._formats import Format


def _rebuild_npu_tensor(
    storage: torch.TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: int | bool,
) -> torch.Tensor:
    """These files have no base sizes, so only a tensor that fills its storage gets its format."""
    tensor = rebuild_tensor(storage, storage_offset, size, stride, requires_grad, backward_hooks)
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    if is_whole and not isinstance(npu_storage_info, bool):
        sizes = "".join(f"{extent}/" for extent in size)
        keys = f"base_sizes_/{sizes}", f"npu_format_/{Format(npu_storage_info).name}"
        set_tensor_metadata(tensor, dict.fromkeys(keys, True))
    return tensor
