"""DLPack for npu tensors, which it calls those of an extension device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils.dlpack import DLDeviceType

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu._formats import get_npu_format


def _naming_npu(original: Callable[..., Any]) -> Callable[..., Any]:
    # PyTorch's own knows the device only by the name that it had before it became "npu".
    @functools.wraps(original)
    def dlpack_device(self: torch.Tensor) -> Any:
        if self.device.type == "npu":
            return DLDeviceType.kDLExtDev, self.device.index
        return original(self)

    return dlpack_device


def _copies(data: torch.Tensor, copy: bool | None = None, dl_device: Any = None) -> bool:
    """Unless it is told, PyTorch copies just when the consumer wants another device."""
    moves = dl_device is not None and tuple(dl_device) != data.__dlpack_device__()
    return moves if copy is None else copy


def _minding_tiles(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def export_plain(data: torch.Tensor, **options: Any) -> Any:
        on_npu = isinstance(data, torch.Tensor) and data.device.type == "npu"
        if on_npu and torch.ops.softnpu.is_tiled(data):
            if not _copies(data, **options):
                raise BufferError(
                    f"DLPack cannot describe a tensor in {get_npu_format(data)!s}: cast "
                    f"it to a base format, or pass copy=True{error_suffix(ErrorCode.UNSUPPORTED)}"
                )
            data = data.cpu().to(data.device)
        return export(data, **options)

    return export_plain


def install() -> None:
    patched: Any = torch
    patched.Tensor.__dlpack_device__ = _naming_npu(torch.Tensor.__dlpack_device__)
    patched._C._to_dlpack_versioned = _minding_tiles(torch._C._to_dlpack_versioned)
    patched._C._to_dlpack = _minding_tiles(torch._C._to_dlpack)
    patched.to_dlpack = patched.utils.dlpack.to_dlpack = torch._C._to_dlpack
