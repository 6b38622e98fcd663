"""The two notions of "equal" behind TestCase. Each function returns what differs, or None."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

_ARRAY_DTYPES = frozenset(
    np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16"),
        *("float16", "float32", "float64"),
    )
)


def is_iterable(obj: object) -> bool:
    try:
        iter(obj)  # type: ignore[call-overload]
    except TypeError:
        return False
    return True


def _first(differences: Iterable[str | None]) -> str | None:
    return next(filter(None, differences), None)


def _both(kind: Any, x: object, y: object) -> bool:
    return isinstance(x, kind) and isinstance(y, kind)


def _either(kind: Any, x: object, y: object) -> bool:
    return isinstance(x, kind) or isinstance(y, kind)


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor | np.generic) else value


def _unequal(x: object, y: object) -> str | None:
    return None if x == y else f"{x!r} != {y!r}"


def gaps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """|x - y| on the CPU, in a type where it does not wrap."""
    x, y = x.detach().cpu(), y.detach().cpu()
    if x.is_complex() or y.is_complex():
        return (x.to(torch.cdouble) - y.to(torch.cdouble)).abs()
    if x.dtype == y.dtype == torch.int64:  # float64 alone cannot tell large neighbours apart
        return torch.maximum((x.double() - y.double()).abs(), (x != y).double())
    return (x.double() - y.double()).abs()


@dataclass(frozen=True)
class MostlyClose:
    """assertRtolEqual: all but a fraction of the elements are close, absolutely or relatively."""

    prec: float
    prec16: float
    auto_trans_dtype: bool

    def compare(self, x: Any, y: Any) -> str | None:
        if _both(Sequence, x, y) and not _either(str | bytes, x, y):
            return _first(self.compare(a, b) for a, b in zip(x, y, strict=False))
        if isinstance(x, torch.Tensor) and isinstance(y, Sequence):
            y = torch.as_tensor(y, dtype=x.dtype)
        elif isinstance(y, torch.Tensor) and isinstance(x, Sequence):
            x = torch.as_tensor(x, dtype=y.dtype)
        if _both(torch.Tensor, x, y):
            return self._tensors(x.detach().cpu(), y.detach().cpu())
        if _both(Number | np.ndarray | np.generic, x, y):
            return self._arrays(np.asarray(x), np.asarray(y))
        return f"dtype error: cannot compare {type(x).__name__} with {type(y).__name__}"

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if self.auto_trans_dtype:
            x = x.to(y.dtype)
        if torch.bfloat16 not in (x.dtype, y.dtype):
            return self._arrays(x.numpy(force=True), y.numpy(force=True))
        if x.shape != y.shape:
            return f"shape error: {tuple(x.shape)} against {tuple(y.shape)}"
        if x.dtype != y.dtype:
            return f"dtype error: {x.dtype} against {y.dtype}"
        if torch.allclose(x, y, rtol=self.prec16, atol=self.prec16):
            return None
        return f"result error: the largest difference is {gaps(x, y).max().item():g}"

    def _arrays(self, x: np.ndarray, y: np.ndarray) -> str | None:
        if x.shape != y.shape:
            return f"shape error: {x.shape} against {y.shape}"
        if x.dtype != y.dtype:
            return f"dtype error: {x.dtype} against {y.dtype}"
        if x.dtype not in _ARRAY_DTYPES:
            return f"dtype error: {x.dtype} cannot be compared"
        if x.dtype == np.bool_:
            differing = np.count_nonzero(x != y)
            return f"result error: {differing} of {x.size} elements differ" if differing else None

        is_nan = np.isnan(x)
        if not np.array_equal(is_nan, np.isnan(y)):
            return "result error: NaNs are at different positions"
        prec, epsilon = (self.prec16, 6e-8) if x.dtype == np.float16 else (self.prec, 1e-9)
        with np.errstate(all="ignore"):
            gap = np.where(is_nan, 0, np.abs(y - x))
            relative_gap = gap / (np.maximum(np.abs(x), np.abs(y)) + epsilon)
        outliers = min(x.size - int(np.count_nonzero(g <= prec)) for g in (gap, relative_gap))
        if outliers <= x.size * prec:
            return None
        return (
            f"result error: {outliers} of {x.size} elements differ by more than {prec:g}; "
            f"the largest difference is {gap.max():g}"
        )


@dataclass(frozen=True)
class Within:
    """assertEqual: every number is within an absolute tolerance."""

    prec: float
    allow_inf: bool
    exact_dtype: bool

    def compare(self, x: Any, y: Any) -> str | None:
        if _either(Number, x, y):
            return self._numbers(_item(x), _item(y))
        if _either(np.bool_, x, y):
            return _unequal(_item(x), _item(y))
        if _both(torch.Tensor, x, y):
            return self._tensors(x.detach(), y.detach())
        if _both(str | bytes, x, y) or _both(set, x, y):
            return _unequal(x, y)
        if _both(OrderedDict, x, y):
            return self.compare(list(x.items()), list(y.items()))
        if _both(dict, x, y):
            return _unequal(set(x), set(y)) or _first(self.compare(x[key], y[key]) for key in x)
        if is_iterable(x) and is_iterable(y):
            if len(x) != len(y):
                return f"lengths differ: {len(x)} against {len(y)}"
            return _first(self.compare(a, b) for a, b in zip(x, y, strict=True))
        return _unequal(x, y)

    def _numbers(self, x: Any, y: Any) -> str | None:
        if not _both(Number | np.ndarray, x, y):
            return _unequal(x, y)
        if math.inf in (abs(x), abs(y)):
            return _unequal(x, y) if self.allow_inf else f"{x} and {y} must be finite"
        return None if abs(x - y) <= self.prec else f"{x} and {y} differ by more than {self.prec}"

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        for fact in ("is_sparse", "is_quantized", "shape", *(["dtype"] * self.exact_dtype)):
            if getattr(x, fact) != getattr(y, fact):
                return f"{fact} differs: {getattr(x, fact)} against {getattr(y, fact)}"
        if x.numel() == 0:
            return None
        if x.is_sparse:
            x, y = x.cpu().coalesce(), y.cpu().coalesce()
            return self.compare((x.indices(), x.values()), (y.indices(), y.values()))
        if x.is_quantized:
            return self.compare(_quantization(x), _quantization(y))
        widens = x.device.type == "cpu" and x.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if widens else x.dtype
        return self._values(x.cpu().to(dtype), y.cpu().to(dtype))

    def _values(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        gap = gaps(x, y)
        if x.is_floating_point() or x.is_complex():
            if x.element_size() == 1:  # the 8-bit floats have no isinf
                x, y = x.float(), y.float()
            for name, find in [("NaNs", torch.isnan), ("infinities", torch.isinf)]:
                if not torch.equal(find(x), find(y)):
                    return f"{name} are at different positions"
            if not self.allow_inf and x.isinf().any():
                return "the tensors hold infinities; pass allow_inf=True to accept them"
            gap = gap.where(x.isfinite(), 0)
        largest = gap.max().item()
        return None if largest <= self.prec else f"a difference of {largest} exceeds {self.prec}"


def _quantization(tensor: torch.Tensor) -> tuple[object, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        parameters: tuple[object, ...] = (tensor.q_scale(), tensor.q_zero_point())
    else:
        parameters = (
            tensor.q_per_channel_scales(),
            tensor.q_per_channel_zero_points(),
            tensor.q_per_channel_axis(),
        )
    return (tensor.qscheme(), tensor.dtype, parameters, tensor.int_repr())
