"""Wrappers that turn the CUDA devices among a call's arguments into npu devices."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_DEVICE_KEYWORDS = ("device", "device_type", "map_location", "device_id", "device_ids")


def to_npu(value: Any) -> Any:
    """Only a whole device name changes: "cuda:1" does, and "cuda_weights.pt" does not."""
    if isinstance(value, str):
        return "npu" + value[4:] if re.fullmatch(r"cuda(:\d+)?", value) else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        # The CUDA keys stay too, for a map_location that meets a file saved on a GPU.
        values = {key: to_npu(device) for key, device in value.items()}
        return {to_npu(key): device for key, device in values.items()} | values
    return value


def _index_to_npu(value: Any) -> Any:
    return torch.device("npu", value) if type(value) is int and value >= 0 else to_npu(value)


def _keywords_to_npu(kwargs: dict[str, Any]) -> dict[str, Any]:
    for keyword in _DEVICE_KEYWORDS:
        if isinstance(value := kwargs.get(keyword), list | tuple):
            kwargs[keyword] = [to_npu(device) for device in value]
        elif value is not None:
            kwargs[keyword] = _index_to_npu(value)
    return kwargs


def redirected(function: Callable[..., Any], takes_index: bool = False) -> Callable[..., Any]:
    """With `takes_index`, a positional integer is a device too."""
    convert = _index_to_npu if takes_index else to_npu

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(convert, args), **_keywords_to_npu(kwargs))

    return call


def redirected_class(original: type) -> type:
    """Stands in for a class that cannot be changed. It makes and matches the original's objects."""

    class Redirecting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            construct = original if cls is stand_in else super().__call__
            return construct(*map(to_npu, args), **_keywords_to_npu(kwargs))

        def __instancecheck__(cls, instance: object) -> bool:
            return cls.__subclasscheck__(type(instance))

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(original if cls is stand_in else cls, subclass)

    stand_in: type = Redirecting(original.__name__, (original,), {"__module__": "torch"})
    return stand_in


def using_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrites a backend such as "nccl" or "cpu:gloo,cuda:nccl", and nothing else."""

    def convert(value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(r"(?i)(^|,)(cuda:)?nccl(?=,|$)", _hccl, value)
        return value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = convert(kwargs["backend"])
        return function(*map(convert, args), **_keywords_to_npu(kwargs))

    return call


def _hccl(match: re.Match[str]) -> str:
    return match[1] + ("npu:hccl" if match[2] else "hccl")
