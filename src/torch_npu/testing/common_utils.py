"""Inputs, skips and small checks that upstream's tests share."""

import atexit
import contextlib
import copy
import functools
import itertools
import json
import os
import statistics
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from softnpu._base.files import replacing
from torch_npu import npu
from torch_npu._compat import HAS_LAPACK
from torch_npu._formats import npu_format_cast
from torch_npu.testing._compare import is_iterable as is_iterable

Test = Callable[..., Any]


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0').strip()}"


def set_npu_device() -> str:
    device = get_npu_device()
    npu.set_device(device)
    return device


def _with_npu_copy(
    tensor: torch.Tensor, npu_format: int, device: str | torch.device | None
) -> tuple[torch.Tensor, torch.Tensor]:
    on_npu = tensor.to(get_npu_device() if device is None else device)
    return tensor, on_npu if npu_format == -1 else npu_format_cast(on_npu, npu_format)


def create_common_tensor(
    item: Sequence[Any],
    minValue: float,
    maxValue: float,
    device: str | torch.device | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Equal uniform tensors on the CPU and npu. `item` is [NumPy dtype, format or -1, shape]."""
    dtype, npu_format, shape = item[:3]
    values = np.random.uniform(minValue, maxValue, shape).astype(dtype)
    return _with_npu_copy(torch.from_numpy(values), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | torch.device | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Equal random tensors on the CPU and npu. Any dtype but bool, half and float gives int32."""
    is_float = dtype in (torch.float16, torch.float32)
    if is_float:
        values = torch.empty(shape, dtype=torch.float32).uniform_(min_value, max_value).to(dtype)
    elif dtype == torch.bool:
        values = torch.randint(2, shape, dtype=dtype)
    else:
        values = torch.randint(min_value, max_value + 1, shape, dtype=torch.int32)
    if no_zero:
        values.masked_fill_(values == 0, 1)
    return _with_npu_copy(values, npu_format if is_float else -1, device)


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool | None:
    """Whether the profile has every expected event and no unexpected one; None if it is empty."""
    seen = {event.key.replace("cached_", "") for event in prof.key_averages()}
    if not seen:
        print("check_operators_in_prof: the profile is empty")
        return None
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[np.ndarray]]:
    """[CPU result, npu result] of `fn` for each of two broadcasts."""
    results = []
    for shape in [(1, 1, 1), (4, 5)]:
        operands = [torch.rand(size, dtype=torch.float32) for size in [(2, 3, 4, 5), shape]]
        on_npu = [operand.to(get_npu_device()) for operand in operands]
        results.append([fn(*operands).numpy(), fn(*on_npu).cpu().numpy()])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Restores the CPU's generator on exit."""
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    if tensor.dim() <= 1:
        return range(tensor.numel() if tensor.dim() else 0)
    return itertools.product(*map(range, tensor.shape))


class _SkipWhenRun:
    """A decorator that decides when the test runs, so that collecting it needs no device."""

    def _reason_to_skip(self) -> str | None:
        raise NotImplementedError

    def __call__(self, fn: Test) -> Test:
        @functools.wraps(fn)
        def run_or_skip(*args: Any, **kwargs: Any) -> Any:
            if reason := self._reason_to_skip():
                raise unittest.SkipTest(reason)
            return fn(*args, **kwargs)

        return run_or_skip


class SkipIfNoLapack(_SkipWhenRun):
    def _reason_to_skip(self) -> str | None:
        return None if HAS_LAPACK else "PyTorch was built without LAPACK"


class SkipIfNotRegistered(_SkipWhenRun):
    def _reason_to_skip(self) -> str | None:
        return "needs Caffe2, which PyTorch no longer has"


class SupportedDevices(_SkipWhenRun):
    """Skips unless the chip's series, such as Ascend910B or Ascend910_93, is listed."""

    def __init__(self, supported_devices: list[str]) -> None:
        self.supported_devices = supported_devices

    def _reason_to_skip(self) -> str | None:
        name = npu.get_device_name(0)
        series = next((s for s in ("Ascend950", "Ascend910_93") if name.startswith(s)), name[:10])
        if series in self.supported_devices:
            return None
        return f"runs only on {', '.join(self.supported_devices)}, and this is {series}"


class SkipIfNotGteCANNVersion(_SkipWhenRun):
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def _reason_to_skip(self) -> str | None:
        utils = npu.utils
        if utils._is_gte_cann_version(self.base_version, module=self.module):
            return None
        version = utils.get_cann_version(module=self.module)
        return f"needs {self.module} {self.base_version} or later, and this is {version}"


@functools.cache
def get_cycles_per_ms() -> float:
    """How many cycles of `torch.npu._sleep` take a millisecond."""
    cycles = 1_000_000

    def measure() -> float:
        start, end = (npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        npu._sleep(cycles)
        end.record()
        end.synchronize()
        return cycles / start.elapsed_time(end)

    return statistics.median(measure() for _ in range(9))


def _create_scaling_models_optimizers(
    device: str = "npu",
    optimizer_ctor: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    optimizer_kwargs: dict[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Two equal models, one to train with a GradScaler and one without, and their optimizers."""
    control = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
    models = control, copy.deepcopy(control)
    options = {"lr": 1.0, **(optimizer_kwargs or {})}
    return *models, *(optimizer_ctor(model.parameters(), **options) for model in models)


def _create_scaling_case(
    device: str = "npu",
    dtype: torch.dtype = torch.float,
    optimizer_ctor: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    optimizer_kwargs: dict[str, Any] | None = None,
) -> tuple[Any, ...]:
    """The models and optimizers, four batches, a loss, and the batch at which to overflow."""
    data = [tuple(torch.randn(8, 8, dtype=dtype, device=device) for _ in "xy") for _ in range(4)]
    models = _create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs)
    return *models, data, torch.nn.MSELoss(), 2


class Baseline:
    """The best known time of each test, kept in a JSON file."""

    def __init__(self, baselineFile: str | os.PathLike[str]) -> None:
        self._path = Path(baselineFile)
        self._changes: dict[str, float] = {}

    def _saved(self) -> dict[str, float]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def get_baseline(self, resourceId: str) -> float | None:
        return (self._saved() | self._changes).get(resourceId)

    def set_baseline(self, resourceId: str, baseline: float) -> None:
        self._changes[resourceId] = baseline

    def save_baseline(self) -> None:
        if self._changes:
            with replacing(self._path) as draft:
                draft.write_text(json.dumps(self._saved() | self._changes, indent=2))


PERF_TEST_ENABLE = os.environ.get("PERF_TEST_ENABLE", "").strip().upper() in (
    *("ON", "1", "YES", "TRUE", "Y"),
)
PerfBaseline = Baseline(os.environ.get("PERF_BASELINE_FILE", "performance_baseline.json"))


@atexit.register
def dump_baseline() -> None:
    PerfBaseline.save_baseline()
