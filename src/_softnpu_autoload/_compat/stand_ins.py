"""What stands in for the device in PyTorch until the program names it.

PyTorch takes a named PrivateUse1 backend for the machine's accelerator, and the name cannot be
taken back. So nothing is registered: each way of naming the device loads it, and starts again.
Loading overwrites the stand-ins and never removes one, since other threads may be using them.
"""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from _softnpu_autoload import asking, callers, loading

_WITH_METHODS = (
    *(torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence),
    *(torch.storage._StorageBase, torch.TypedStorage),
)
# Calls that take the device's name, or its backend's, and do not read it as a torch.device first.
# The last two must also see a setting that was made after `import torch`.
_TAKING_NAMES = (
    (torch.serialization, "default_restore_location"),
    *([(dist.Backend, "__new__"), (dist.DeviceMesh, "__init__")] if dist.is_available() else []),
    (torch.nn.Module, "to"),
    (torch.accelerator, "current_accelerator"),
)
_ANSWERS_OF_NO_DEVICE = {"is_available": False, "is_initialized": False, "device_count": 0}
_OLD_CHECKPOINTS_REBUILD = "torch_npu.utils.storage._rebuild_npu_tensor"


def _loaded(module: str) -> Any:
    loading.load_device()
    return importlib.import_module(module)


def _wraps(original: Callable[..., Any]) -> Callable[[Any], Any]:
    """As functools.wraps, and a warning's stacklevel skips the wrapper, as it does importlib."""

    def decorate(wrapper: Any) -> Any:
        name = f"<{__name__}, like importlib._bootstrap>"
        wrapper.__code__ = wrapper.__code__.replace(co_filename=name)
        return functools.wraps(original)(wrapper)

    return decorate


def _probe(name: str) -> Callable[[], Any]:
    def answer() -> Any:
        if "torch_npu" in sys.modules or asking.answer_probe():
            return getattr(_loaded("torch_npu.npu"), name)()
        return _ANSWERS_OF_NO_DEVICE[name]

    return answer


class _DeviceModule(ModuleType):
    """torch.npu. Three questions leave the device alone, and anything else is a use of it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module 'torch.npu' has no attribute '{name}'")
        if name in _ANSWERS_OF_NO_DEVICE:
            return _probe(name)
        return getattr(_loaded("torch_npu.npu"), name)


def _add_device_module() -> None:
    others, module = torch.__getattr__, _DeviceModule("torch.npu")

    @_wraps(others)
    def look_up(name: str) -> Any:
        if name != "npu":
            return others(name)
        caller = sys._getframe(1)
        in_dynamo = str(caller.f_globals.get("__name__")).startswith("torch._dynamo")
        # PyTorch does not know the name, so it has it from the program, as in fork_rng.
        if asking.asked() or (callers.package_of(caller) == "torch" and not in_dynamo):
            return _loaded("torch_npu.npu")
        is_probe = in_dynamo or callers.probes_for_npu(caller.f_code, caller.f_lasti)
        return others(name) if is_probe and not asking.answer_probe() else module

    vars(torch)["__getattr__"] = look_up


def _add_operators() -> None:
    """A module's own __getattr__ comes before its class's, which then finds the operator."""

    def look_up(name: str) -> None:
        if asking.waiting and not callers.is_looking_up_by_name(sys._getframe(1)):
            loading.load_device()
        raise AttributeError(name)

    for space in (torch.ops.npu, torch.ops.atb):
        vars(space)["__getattr__"] = look_up


def _add_methods(owner: Any) -> None:
    def npu(self: Any, *args: Any, **kwargs: Any) -> Any:
        loading.load_device()
        if owner.npu is npu:
            raise RuntimeError("there is no npu device: sys.modules holds another torch_npu")
        return owner.npu(self, *args, **kwargs)

    owner.npu = npu
    if owner is not torch.nn.Module:
        owner.is_npu = False


def _names_the_device(argument: object) -> bool:
    found = re.findall(r"\b(?:npu|hccl|lccl)\b", argument, re.I) if type(argument) is str else []
    taken = dist.Backend.backend_list if dist.is_available() else []  # Gaudi has an hccl too
    return any(name.lower() not in taken for name in found)


def _load_if_named(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @_wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            asking.waiting
            and not torch.compiler.is_compiling()
            and (any(map(_names_the_device, (*args, *kwargs.values()))) or asking.asked())
        ):
            loading.load_device()
            if not asking.waiting:
                return getattr(owner, name)(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call)


def _open_checkpoints() -> None:
    load = torch.serialization._legacy_load

    @_wraps(load)
    def load_again_if_the_device_came(file: Any, *args: Any, **kwargs: Any) -> Any:
        """The device changes how the non-zip layout is read, which cannot begin half way."""
        if not asking.waiting:
            return load(file, *args, **kwargs)
        start = file.tell()
        try:
            result = load(file, *args, **kwargs)
            if asking.waiting:
                return result
            del result
        except RuntimeError:
            if asking.waiting:
                raise
        file.seek(0, os.SEEK_END)  # drops the buffer, as PyTorch has moved the descriptor under it
        file.seek(start)
        return torch.serialization._legacy_load(file, *args, **kwargs)

    def rebuild(*arguments: Any) -> Any:
        module, _, name = _OLD_CHECKPOINTS_REBUILD.rpartition(".")
        return getattr(_loaded(module), name)(*arguments)

    torch.serialization._legacy_load = load_again_if_the_device_came
    torch.serialization.add_safe_globals([(rebuild, _OLD_CHECKPOINTS_REBUILD)])


def _keep_seeds() -> None:
    """torch.manual_seed and torch.seed reach only a device that has loaded."""
    seed_device = torch.random._seed_custom_device

    @_wraps(seed_device)
    def seed_or_keep(seed: int) -> None:
        asking.seed = int(seed) if asking.waiting else None
        seed_device(seed)

    torch.random._seed_custom_device = seed_or_keep


@functools.cache
def install() -> None:
    _add_device_module()
    _add_operators()
    for cls in _WITH_METHODS:
        _add_methods(cls)
    for owner, name in _TAKING_NAMES:
        _load_if_named(owner, name)
    _open_checkpoints()
    _keep_seeds()
    asking.waiting = True
