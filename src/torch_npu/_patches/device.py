"""The device's module, its methods on tensors and storages, and its defaults."""

import functools
import sys
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
import torch.utils.deterministic

from _softnpu_autoload import asking
from softnpu import _native
from softnpu._base import CANN_VERSION
from torch_npu import npu
from torch_npu._errors import ErrorCode, error_suffix
from torch_npu._operators import EXPOSED
from torch_npu.npu._legacy_types import TYPES

_QUANTISED = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def _register_device_module() -> None:
    """As torch._register_device_module, which would take the stand-in for a module."""
    vars(torch)["npu"] = sys.modules["torch.npu"] = npu
    torch.get_device_module.cache_clear()
    # Without these, `import torch.npu.amp` would run the file again under a second name.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch", 1)] = module


def _generate_methods() -> None:
    """PyTorch refuses to overwrite a method, and `import torch` may have left stand-ins."""
    registration: Any = torch.utils.backend_registration
    check, registration._check_register_once = registration._check_register_once, lambda *_: None
    registration.generate_methods_for_privateuse1_backend(
        for_storage=True, unsupported_dtype=_QUANTISED
    )
    registration._check_register_once = check


def _name_tensor_types_again() -> None:
    """Tensor.type keeps the name that the device's slot had at its first call with a type."""
    convert = torch.Tensor.type
    named = {key: cls for name, cls in TYPES.items() for key in (cls, f"torch.npu.{name}")}

    @functools.wraps(convert)
    def type_(self: Any, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            return convert(self).replace("torch.privateuseone.", "torch.npu.")
        if wanted := named.get(dtype):
            device = self.device if self.is_npu else "npu"
            return self.to(device, wanted.dtype, non_blocking, **kwargs)  # type: ignore[attr-defined]
        return convert(self, dtype, non_blocking, **kwargs)

    torch.Tensor.type = type_  # type: ignore[method-assign]


def _fill_empty_only_on_request() -> None:
    """PyTorch's flag starts as True, but the card heeds it only once the user has set it."""
    settings: Any = type(torch.utils.deterministic)
    flag = settings.fill_uninitialized_memory

    def set_flag(module: object, fill: bool) -> None:
        flag.fset(module, fill)
        _native.set_fills_empty(fill)

    settings.fill_uninitialized_memory = flag.setter(set_flag)


def _moved(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"torch.{name} is no longer supported. Use torch_npu.{name}."
        + error_suffix(ErrorCode.UNSUPPORTED)
    )


def _point_to_torch_npu() -> None:
    """Upstream once had its operators on torch itself."""
    for name, row in EXPOSED.items():
        if row.space == "npu":
            vars(torch).setdefault(name, functools.partial(_moved, name))


def install() -> None:
    _register_device_module()
    _generate_methods()
    if asking.waiting:
        _name_tensor_types_again()
    _native.fit_threads_to_quota()
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")
    torch.version.cann = CANN_VERSION  # type: ignore[attr-defined]
    _point_to_torch_npu()
    _fill_empty_only_on_request()
