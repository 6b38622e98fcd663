"""Importing this lets flex_attention run on the device, by PyTorch's unfused formulas."""

import importlib
import inspect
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


def _listed_blocks(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    """[batch, heads, rows, columns]: whether a block is among the first `counts` of its row."""
    used = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    named = indices.unsqueeze(-1) == torch.arange(columns, device=indices.device)
    return (named & used.unsqueeze(-1)).any(-2)


def _heeding_blocks(block_mask: Any, keys: int) -> Any:
    """The formulas ask only mask_mod. A compiled kernel skips the blocks that are not listed, and
    does not ask it in the full ones."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    height, width, mask_mod = block_mask[-3:]
    columns = (keys + width - 1) // width
    partial = _listed_blocks(counts, indices, columns)
    full = None if full_counts is None else _listed_blocks(full_counts, full_indices, columns)

    def keeps(batch: Any, head: Any, row: Any, column: Any, *buffers: Any) -> Any:
        block = batch % partial.size(0), head % partial.size(1), row // height, column // width
        kept = partial[block] & mask_mod(batch, head, row, column, *buffers)
        return kept if full is None else kept | full[block]

    return *block_mask[:-1], keeps


def _trace_through(operator: Any, formula: Any) -> None:
    """Inductor's templates are for other devices, so a compiled graph holds plain operators."""
    functionalize = operator.python_key_table[FunctionalTensorMode]

    def decompose(mode: Any, *args: Any) -> Any:
        if args[0].device.type != "npu":
            return functionalize(mode, *args)
        given = inspect.signature(formula).bind(*args).arguments
        with mode:
            given["block_mask"] = _heeding_blocks(given["block_mask"], given["key"].size(-2))
            return formula(**given)

    operator.python_key_table[FunctionalTensorMode] = decompose


flex_attention._validate_device = _validate_other_devices
_trace_through(_operators.flex_attention, _operators.sdpa_dense)
_trace_through(_operators.flex_attention_backward, _operators.sdpa_dense_backward)
