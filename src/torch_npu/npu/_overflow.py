"""Finding overflow. Older chips saturate and set a flag; newer ones and SoftNPU make infinities."""

import math

import torch

import torch_npu
from torch_npu._errors import ErrorCode, error_suffix, warn


def get_npu_overflow_flag() -> bool:
    if torch_npu.npu.utils.is_support_inf_nan():
        raise RuntimeError(
            "Unsupported api when soc_version >= Ascend910B1, please use npu_check_overflow"
            + error_suffix(ErrorCode.UNSUPPORTED)
        )
    raise NotImplementedError(
        "get_npu_overflow_flag: SoftNPU overflows to infinity on every chip and keeps no flag. "
        "Use torch_npu.npu.utils.npu_check_overflow." + error_suffix(ErrorCode.UNSUPPORTED)
    )


def clear_npu_overflow_flag() -> None:
    if torch_npu.npu.utils.is_support_inf_nan():
        warn("clear_npu_overflow_flag does nothing: this chip overflows to infinity.")


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether a number, or the sum of a tensor, is infinite or NaN."""
    if isinstance(grad, torch.Tensor):
        grad = grad.detach().sum(dtype=torch.float32).item()
    elif not isinstance(grad, float):
        raise RuntimeError(
            f"npu_check_overflow: expected a tensor or a float, got {type(grad).__name__}"
            + error_suffix(ErrorCode.TYPE)
        )
    return not math.isfinite(grad)
