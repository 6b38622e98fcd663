"""Importing this lets flex_attention run on the device, by PyTorch's unfused formulas."""

import importlib
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.nn.attention import flex_attention

# Its package binds the same name to the operator.
_operators = importlib.import_module("torch._higher_order_ops.flex_attention")
_validate_device = flex_attention._validate_device
_AUTOCAST = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _validate_other_devices(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.device.type != "npu":
        _validate_device(query, key, value)


def _without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST))


@_operators.flex_attention.py_impl(_AUTOCAST)
def _autocast_forward(*args: Any) -> Any:
    operands = torch.amp.autocast_mode._cast(args[:3], "npu", torch.get_autocast_dtype("npu"))
    with _without_autocast():
        return _operators.flex_attention(*operands, *args[3:])


@_operators.flex_attention_backward.py_impl(_AUTOCAST)
def _autocast_backward(*args: Any) -> Any:
    with _without_autocast():
        return _operators.flex_attention_backward(*args)


def _trace_through(operator: Any, formula: Any) -> None:
    """Inductor's templates are for other devices, so a compiled graph holds plain operators."""
    functionalize = operator.python_key_table[FunctionalTensorMode]

    def decompose(mode: Any, query: torch.Tensor, *rest: Any) -> Any:
        if query.device.type != "npu":
            return functionalize(mode, query, *rest)
        with mode:
            return formula(query, *rest)

    operator.python_key_table[FunctionalTensorMode] = decompose


flex_attention._validate_device = _validate_other_devices
_trace_through(_operators.flex_attention, _operators.sdpa_dense)
_trace_through(_operators.flex_attention_backward, _operators.sdpa_dense_backward)
