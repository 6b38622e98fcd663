"""What the chip is, and what it can do."""

import dataclasses
import functools
import os
import re
import uuid

from softnpu import _native, _tables
from torch_npu._errors import ErrorCode, error_suffix, warn
from torch_npu.npu._lifecycle import _lazy_init
from torch_npu.npu._utils import Device, _checked_index

_MIB = 1 << 20


@dataclasses.dataclass(frozen=True, repr=False)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    uuid: uuid.UUID
    L2_cache_size: int
    multi_processor_count: int
    # CUDA's attributes, which ported code reads and which mean nothing on this chip.
    major: None = None
    minor: None = None
    is_multi_gpu_board: None = None
    is_integrated: None = None
    max_threads_per_multi_processor: None = None
    regs_per_multiprocessor: None = None
    warp_size: None = None
    gcnArchName: None = None

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory // _MIB}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={self.L2_cache_size // _MIB}MB)"
        )


@functools.cache
def _properties(index: int) -> _NPUDeviceProperties:
    settings = _native.settings()
    # From the id within the machine, so that processes that see different devices agree.
    physical_id = dict(enumerate(_tables.visible_devices())).get(index, index)
    return _NPUDeviceProperties(
        name=settings.chip_name,
        total_memory=settings.memory,
        cube_core_num=settings.chip.cube_cores,
        vector_core_num=settings.chip.vector_cores,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"softnpu {os.uname().nodename} {physical_id}"),
        L2_cache_size=settings.chip.l2_size,
        multi_processor_count=settings.chip.vector_cores,
    )


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    """The chip's name, memory, cores and cache."""
    _lazy_init()
    return _properties(_checked_index(device_name, AssertionError))


def get_device_name(device_name: Device = None) -> str:
    """The chip's name. It initializes nothing."""
    _checked_index(device_name, AssertionError)
    return _native.settings().chip_name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    """The pair in TORCH_NPU_DEVICE_CAPABILITY, or None: the chip has no CUDA capability."""
    warn(
        "torch.npu.get_device_capability has no meaning on an NPU. It returns the value of "
        "TORCH_NPU_DEVICE_CAPABILITY, or None."
    )
    text = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").strip()
    if not text:
        return None
    pair = re.fullmatch(r"([0-9]+)\.([0-9]+)", text)
    if pair is None:
        raise ValueError(
            f"TORCH_NPU_DEVICE_CAPABILITY is {text!r}, but it takes major.minor, such as 8.0"
            + error_suffix(ErrorCode.VALUE)
        )
    return int(pair[1]), int(pair[2])


def get_soc_version() -> int:
    """The chip's code: 220 for Ascend910B1."""
    return _native.settings().chip.code


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the chip's kernels take bfloat16."""
    return _native.settings().chip.has_bfloat16


def is_support_inf_nan() -> bool:
    """Whether overflow gives inf and NaN, rather than saturating."""
    return _native.settings().inf_nan


def current_blas_handle() -> None:
    """Warns and returns None: the chip has no BLAS handle."""
    warn("NPU does not use a BLAS handle; torch.npu.current_blas_handle returns None.")
