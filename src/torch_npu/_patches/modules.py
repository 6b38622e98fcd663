"""Module.npu and Module.to, which on the card also cast weights to its formats."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from softnpu import _native
from torch_npu import npu
from torch_npu._compat import holds_device_memory
from torch_npu._errors import warn_once
from torch_npu._formats import Format, npu_format_cast

Casts = Iterator[tuple[torch.Tensor | None, int]]


def _casts_for_the_aclop_path(module: nn.Module) -> Casts:
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
            yield tensor, Format.NC1HWC0
    elif isinstance(module, nn.Conv2d) and module.groups == 1:
        yield module.weight, Format.FRACTAL_Z
    elif isinstance(module, nn.Conv3d):
        yield module.weight, Format.FRACTAL_Z_3D


def _casts_for_tiled_products(module: nn.Module) -> Casts:
    if isinstance(module, nn.Linear):
        yield module.weight, Format.FRACTAL_NZ
    elif isinstance(module, nn.MultiheadAttention):
        for weight in (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight):
            yield weight, Format.FRACTAL_NZ


def cast_weight(self: nn.Module, device: str | int | torch.device | None) -> None:
    """Casts the weights that the card's present settings want tiled."""
    if device is None or not (isinstance(device, int) or torch.device(device).type == "npu"):
        return
    rules = [] if npu.is_jit_compile_false() else [_casts_for_the_aclop_path]
    rules += [] if npu.get_mm_bmm_format_nd() else [_casts_for_tiled_products]
    for tensor, wanted in (cast for rule in rules for m in self.modules() for cast in rule(m)):
        if tensor is None or nn.parameter.is_lazy(tensor) or not holds_device_memory(tensor):
            continue
        if not _native.internal_format():
            warn_once("cast_weight", "Weights stay plain, as with allow_internal_format=False.")
            return
        tensor.data = npu_format_cast(tensor.data, wanted)


def install(module: Any = nn.Module) -> None:
    move, convert = module.npu, module.to

    @functools.wraps(move)
    def to_npu(self: nn.Module, device: int | torch.device | None = None) -> nn.Module:
        cast_weight(move(self, device), "npu")
        return self

    @functools.wraps(convert)
    def to(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        moved = convert(self, *args, **kwargs)
        cast_weight(moved, torch._C._nn._parse_to(*args, **kwargs)[0])
        return moved

    module.npu, module.to, module.cast_weight = to_npu, to, cast_weight
    nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
