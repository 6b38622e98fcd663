"""How npu tensors print."""

from typing import Any

import torch
from torch import _tensor_str

from torch_npu._compat import holds_device_memory
from torch_npu._formats import Format, get_npu_format
from torch_npu._tensors import without_repeats


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A broadcast is copied unexpanded: it may stand for more elements than the host can hold."""
    return without_repeats(tensor.as_subclass(torch.Tensor).detach()).cpu().expand(tensor.shape)


def install() -> None:
    describe, tabulate = _tensor_str._str_intern, _tensor_str._tensor_str

    def describe_as_on_the_card(tensor: torch.Tensor, **options: Any) -> str:
        if holds_device_memory(tensor) and get_npu_format(tensor) != Format.ND:
            tensor = _host_copy(tensor)
        return describe(tensor, **options)

    # Formatting computes in float64, and must not meet the card's rules, warnings or profiler.
    def tabulate_on_the_host(tensor: torch.Tensor, indent: int) -> str:
        return tabulate(_host_copy(tensor) if holds_device_memory(tensor) else tensor, indent)

    _tensor_str._str_intern = describe_as_on_the_card  # type: ignore[assignment]
    _tensor_str._tensor_str = tabulate_on_the_host
