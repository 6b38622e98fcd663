"""Hears PyTorch read the string "npu" as a device. See csrc/autoload/device_name.cpp."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from _softnpu_autoload import asking, loading


@ctypes.CFUNCTYPE(ctypes.c_bool)
def _heard() -> bool:
    """Returns whether to go on listening. If the device does not load, PyTorch refuses the name."""
    try:
        if asking.waiting:
            loading.load_device()
    except Exception as error:
        asking.give_up(error)
    return asking.waiting


@functools.cache
def interpose(torch_folder: str) -> None:
    spec = importlib.util.find_spec("_softnpu_autoload._device_name")
    library = spec and spec.origin
    c10 = os.fsencode(Path(torch_folder, "lib", "libc10.so"))
    if library and ctypes.CDLL(library).softnpu_listen(c10, _heard):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
