"""Storage methods for tiled storages, whose nbytes() is more than their logical buffer.

Copies address the logical buffer, and `storage[i]` the bytes as they lie.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import UntypedStorage
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.storage import TypedStorage
from torch.utils._mode_utils import no_dispatch

from torch_npu._patches import wraps
from torch_npu._patches.after_import import after_import
from torch_npu._tensors import is_tiled, logical_bytes

# Libraries that refuse to save a tensor that does not cover its storage, and how they ask its size.
_STORAGE_SIZES = {
    "safetensors.torch": "storage_size",
    "huggingface_hub.serialization._torch": "get_torch_storage_size",
}

_untyped_clone = UntypedStorage.clone
_untyped_cpu = UntypedStorage.cpu
_untyped_copy = UntypedStorage.copy_
_untyped_getitem = UntypedStorage.__getitem__
_untyped_setitem = UntypedStorage.__setitem__
_typed_getitem = TypedStorage._getitem


def _on_npu(storage: object) -> bool:
    return isinstance(storage, UntypedStorage) and storage.device.type == "npu"


def _physical(storage: UntypedStorage) -> UntypedStorage:
    if not _on_npu(storage):
        return storage
    return torch.ops.softnpu.physical_bytes(logical_bytes(storage)).untyped_storage()


def _clone(self: UntypedStorage) -> UntypedStorage:
    """Keeps the descriptor, and with it `copy.deepcopy` keeps formats."""
    if not _on_npu(self):
        return _untyped_clone(self)
    return torch._lazy_clone(logical_bytes(self)).untyped_storage()


def _cpu(self: UntypedStorage) -> UntypedStorage:
    return logical_bytes(self).cpu().untyped_storage() if _on_npu(self) else _untyped_cpu(self)


def _copy(self: UntypedStorage, src: UntypedStorage, *args: Any, **kwargs: Any) -> UntypedStorage:
    if (_on_npu(self) or _on_npu(src)) and isinstance(src, UntypedStorage):
        to, source = logical_bytes(self), logical_bytes(src)
        padded = len(to) != self.nbytes() or len(source) != src.nbytes()
        if padded and (len(to) == len(source) or self.nbytes() == src.nbytes()):
            shared = min(len(to), len(source))
            to[:shared].copy_(source[:shared], *args, **kwargs)
            to[shared:].zero_()
            return self
    return _untyped_copy(self, src, *args, **kwargs)


def _getitem(self: UntypedStorage, index: Any) -> Any:
    return _untyped_getitem(_physical(self), index)


def _setitem(self: UntypedStorage, index: Any, value: Any) -> None:
    _untyped_setitem(_physical(self), index, value)


def _getitem_typed(self: TypedStorage, index: Any) -> Any:
    if _on_npu(self._untyped_storage):
        physical = _physical(self._untyped_storage)
        self = TypedStorage(wrap_storage=physical, dtype=self.dtype, _internal=True)
    return _typed_getitem(self, index)


def _logical_size(tensor: torch.Tensor) -> int:
    return len(logical_bytes(tensor.untyped_storage()))


def _trace_logical_sizes() -> None:
    """A graph may take a view of all that its input's fake storage holds."""

    @wraps(MetaTensorDescriber, "describe_tensor")
    def describe(original: Any, describer: Any, tensor: Any, **options: Any) -> Any:
        described = original(describer, tensor, **options)
        with no_dispatch():  # a fake mode may be on
            if described.storage is None or not is_tiled(tensor):
                return described
            storage = dataclasses.replace(described.storage, size=_logical_size(tensor))
        return dataclasses.replace(described, storage=storage)


def _package_logical_sizes(exporter: Any) -> None:
    """It writes `storage.cpu()`, and records the size of the storage itself."""

    @wraps(exporter.PackageExporter, "_persistent_id")
    def identify(original: Any, self: Any, obj: Any) -> Any:
        identity = original(self, obj)
        typed = isinstance(obj, TypedStorage)
        if not _on_npu(storage := obj._untyped_storage if typed else obj):
            return identity
        return *identity[:-1], len(logical_bytes(storage)) // (obj.dtype.itemsize if typed else 1)


def _save_padded_tensors(function: str, library: Any) -> None:
    if not hasattr(library, function):  # a release that lacks it must still import
        return

    @wraps(library, function)
    def size(original: Any, tensor: torch.Tensor) -> int:
        return _logical_size(tensor) if is_tiled(tensor) else original(tensor)


def install() -> None:
    _trace_logical_sizes()
    after_import("torch.package.package_exporter")(_package_logical_sizes)
    for library, function in _STORAGE_SIZES.items():
        after_import(library)(functools.partial(_save_padded_tensors, function))
    for owner, name, method in (
        (UntypedStorage, "clone", _clone),
        (UntypedStorage, "cpu", _cpu),
        (UntypedStorage, "copy_", _copy),
        (UntypedStorage, "__getitem__", _getitem),
        (UntypedStorage, "__setitem__", _setitem),
        (TypedStorage, "_getitem", _getitem_typed),
    ):
        setattr(owner, name, method)
