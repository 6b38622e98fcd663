"""Importing this lets Dynamo trace `torch.npu.device` and `torch.npu.amp.autocast` before
PyTorch 2.13, where it knows such contexts only by CUDA's classes.
"""

import inspect
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, ctx_manager
from torch._dynamo.variables.user_defined import UserDefinedClassVariable

from torch_npu import npu
from torch_npu._patches import wraps


class _DeviceVariable(ctx_manager.ContextWrappingVariable):
    def enter(self, tx: Any) -> Any:
        (index,) = self.target_values
        outer = npu._exchange_device(index)
        self.set_cleanup_hook(tx, lambda: npu._maybe_exchange_device(outer))
        self.proxy = tx.output.create_node("call_function", npu._exchange_device, (index,), {})
        return ConstantVariable.create(None)

    def exit(self, tx: Any, *exception: Any) -> Any:
        self.cleanup_assert()
        tx.output.create_node("call_function", npu._maybe_exchange_device, (self.proxy,), {})
        return ConstantVariable.create(False)

    def module_name(self) -> str:
        return "torch_npu.npu"

    def fn_name(self) -> str:
        return "device"


@wraps(UserDefinedClassVariable, "call_function")
def _construct(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    is_ours = variable.value is npu.device or variable.value is npu.amp.autocast
    if not (is_ours and all(each.is_python_constant() for each in (*args, *kwargs.values()))):
        return original(variable, tx, args, kwargs)
    call = inspect.signature(variable.value).bind(*args, **kwargs)
    if variable.value is npu.device:
        index = npu._get_device_index(call.args[0].as_python_constant(), optional=True)
        return _DeviceVariable(target_values=[index])
    call.apply_defaults()
    autocast: Any = ctx_manager.AutocastModeVariable
    return autocast.create(torch.amp.autocast, ["npu"], dict(call.arguments))
