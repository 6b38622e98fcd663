"""Tells the checker when the host reads a tensor's memory with no operator."""

from typing import Any

import torch

from softnpu import _native
from softnpu.checker._compat.pinned_arrays import PinnedArray

_BEFORE_THE_CPUS_TAGGER = -7  # a priority, which no other tagger may share


def _tell_of_saving(storage: Any) -> None:
    """`torch.save` and pickle ask each tagger where a storage lies, and then read its bytes."""
    if _native.transfers_pending() and storage.device.type == "cpu" and storage.nbytes():
        # Partial, since the tensor that is saved may be any view of it.
        _native.host_touches("save", storage.data_ptr(), [storage.nbytes()], [1], False, True)


def install() -> None:
    for name, view_class in (("tolist", None), ("numpy", PinnedArray)):
        setattr(torch.Tensor, name, _native.watching_reads(torch.Tensor, name, view_class))
    torch.serialization.register_package(_BEFORE_THE_CPUS_TAGGER, _tell_of_saving, lambda *_: None)
