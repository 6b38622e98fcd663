"""Importing this lets Dynamo trace the device's streams, events and queries."""

import contextlib
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch._dynamo.variables import ctx_manager
from torch._dynamo.variables.user_defined import UserDefinedClassVariable

from softnpu import _native
from torch_npu import npu


class NpuInterface(DeviceInterface):
    device = npu.device
    Event = npu.Event
    Stream = npu.Stream

    class Worker(DeviceInterface.Worker):
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)

        @staticmethod
        def get_device_properties(device: Any = None) -> Any:
            # Inductor asks every kind of device before it forks, which must not initialize ours.
            if device is None and not npu.is_initialized():
                return None
            return npu.get_device_properties(device)

    @staticmethod
    def get_raw_stream(device_idx: int) -> int:
        return npu.current_stream(device_idx).npu_stream

    @staticmethod
    def is_bf16_supported(including_emulation: bool = False) -> bool:
        return npu.is_bf16_supported()

    @staticmethod
    def get_compute_capability(device: Any = None) -> int:
        return npu.get_soc_version()


for _name in (
    *("current_device", "set_device", "device_count", "is_available", "memory_allocated"),
    *("stream", "current_stream", "set_stream", "synchronize"),
    *("_exchange_device", "_maybe_exchange_device"),
):
    setattr(NpuInterface, _name.lstrip("_"), staticmethod(getattr(npu, _name)))
for _name in ("npu", *(f"npu:{index}" for index in range(_native.MAX_DEVICES))):
    register_interface_for_device(_name, NpuInterface)


if hasattr(ctx_manager, "GenericDeviceVariable"):

    class _DeviceVariable(ctx_manager.GenericDeviceVariable):
        _exchange_fn = staticmethod(npu._exchange_device)
        _maybe_exchange_fn = staticmethod(npu._maybe_exchange_device)
        _get_device_index_fn = staticmethod(npu._get_device_index)

        def module_name(self) -> str:
            return "torch_npu.npu"

        def python_type(self) -> type:
            return npu.device

    ctx_manager._device_context_manager_map[npu.device] = _DeviceVariable
else:
    from torch_npu._patches import older_contexts  # noqa: F401

UserDefinedClassVariable._in_graph_classes().update((npu.Stream, npu.Event))

# What is fixed for the process.
for _function in (
    *(npu.is_available, npu.device_count, npu.is_bf16_supported),
    *(npu.get_device_name, npu.get_device_properties, npu.get_soc_version),
):
    torch.compiler.assume_constant_result(_function)


def _traced_for(function: Any) -> Any:
    """Dynamo knows how to trace torch.accelerator, and a stream that is used as a context."""
    if function in get_torch_obj_rule_map():  # after transfer_to_npu it is torch.cuda's too
        return lambda stand_in: stand_in
    return torch.compiler.substitute_in_graph(function)


@_traced_for(npu.current_device)
def _current_device() -> int:
    return torch.accelerator.current_device_index()


def _traced_device(device: Any) -> torch.device:
    if device is None:
        device = torch.accelerator.current_device_index()
    return torch.device("npu", device) if isinstance(device, int) else torch.device(device)


@_traced_for(npu.current_stream)
def _current_stream(device: Any = None) -> Any:
    if device is None:
        return torch.accelerator.current_stream()
    return torch.accelerator.current_stream(_traced_device(device))


@_traced_for(npu.synchronize)
def _synchronize(device: Any = None) -> None:
    torch.accelerator.synchronize(_traced_device(device))


@_traced_for(npu.stream)
def _stream(stream: Any) -> Any:
    return contextlib.nullcontext() if stream is None else stream
