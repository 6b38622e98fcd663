"""Autocast's state for the device. csrc/ops/aten/autocast.cpp has the policy of each operator."""

import torch

from torch_npu._compat import constant_when_traced
from torch_npu.npu.utils import is_bf16_supported

__all__ = [
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]


@constant_when_traced  # entering autocast calls it, which would break the graph
def get_amp_supported_dtype() -> list[torch.dtype]:
    if is_bf16_supported():
        return [torch.float16, torch.bfloat16, torch.float32]
    return [torch.float16, torch.float32]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)
