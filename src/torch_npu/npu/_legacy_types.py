"""torch.npu.FloatTensor, torch.npu.FloatStorage and their kin."""

from typing import Any, NoReturn

import torch

from torch_npu._compat import legacy_storage_type
from torch_npu._errors import ErrorCode, error_suffix, warn_once

_DTYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = False
    is_sparse = False

    # Tensor.type(cls) looks a class up by its C-level name, which therefore holds the module too.
    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__

    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, torch.Tensor)
            and instance.device.type == "npu"
            and instance.dtype == cls.dtype
            and instance.layout == cls.layout
        )

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        warn_once(
            "tensor types",
            "The torch.npu.*DtypeTensor constructors are no longer recommended. "
            "Use torch.tensor(data, dtype=..., device='npu').",
        )
        return torch.empty(0, dtype=cls.dtype, device="npu").new(*args, **kwargs)


def _refuse_host_memory(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"{cls.__name__}: an npu storage cannot wrap host memory"
        + error_suffix(ErrorCode.UNSUPPORTED)
    )


def _define(name: str, dtype: torch.dtype) -> dict[str, type]:
    tensor, storage = f"{name}Tensor", f"{name}Storage"
    facts = {"__module__": "torch.npu", "__qualname__": tensor, "dtype": dtype}
    return {
        tensor: _TensorType(f"torch.npu.{tensor}", (), facts),
        storage: legacy_storage_type(storage, dtype, _refuse_host_memory),
    }


TYPES = {key: cls for name, dtype in _DTYPES.items() for key, cls in _define(name, dtype).items()}
