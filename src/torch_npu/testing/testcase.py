"""The base class of upstream's tests, and their entry point."""

import contextlib
import os
import random
import re
import sys
import time
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import expecttest
import torch

from softnpu._base.files import replacing
from torch_npu._compat import sparse_parts
from torch_npu.testing import common_utils
from torch_npu.testing._compare import MostlyClose, Within, gaps, is_iterable

__all__ = ["TestCase", "run_tests"]


def run_tests() -> None:
    """Runs the tests of the main module. With IN_CI=1 it writes XML reports too."""
    runner = None
    if os.environ.get("IN_CI") == "1":
        import xmlrunner

        runner = xmlrunner.XMLTestRunner(output=os.environ.get("TEST_REPORT_PATH", "test-reports"))
    unittest.main(argv=sys.argv, testRunner=runner)


@contextlib.contextmanager
def _recorded_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


class TestCase(expecttest.TestCase):
    """Asserts that understand tensors. None of them depends on setUp having run."""

    precision: float = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest") -> None:
        super().__init__(method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = common_utils.set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        result = super().run(result)
        if result is not None and common_utils.PERF_TEST_ENABLE:
            self._time_against_baseline(result)
        return result

    def _time_against_baseline(self, result: unittest.TestResult) -> None:
        rerun = unittest.TestResult()
        start = time.perf_counter()
        super().run(rerun)
        seconds = time.perf_counter() - start
        if rerun.skipped or not rerun.wasSuccessful():
            return
        baseline = common_utils.PerfBaseline.get_baseline(self.id())
        if baseline is None or seconds < 0.9 * baseline:
            common_utils.PerfBaseline.set_baseline(self.id(), seconds)
        elif seconds > 1.2 * baseline:
            try:
                self.fail(f"took {seconds:.4f} s, over 1.2 times the baseline of {baseline:.4f} s")
            except self.failureException:
                result.addFailure(self, sys.exc_info())

    def _fail_on(self, difference: str | None, message: str | None) -> None:
        if difference:
            self.fail(f"{difference} : {message}" if message else difference)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fails if more than a fraction `prec` of the elements is off by more than `prec`, both
        absolutely and relatively. The half types use `prec16`."""
        self._fail_on(MostlyClose(prec, prec16, auto_trans_dtype).compare(x, y), message)

    def _tolerance(self, prec: float | str | None, message: str) -> tuple[float, str]:
        if isinstance(prec, str):
            return self.precision, message or prec
        return self.precision if prec is None else prec, message

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Fails if any number differs by more than the absolute tolerance `prec`."""
        prec, message = self._tolerance(prec, message)
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        self._fail_on(Within(prec, bool(allow_inf), bool(exact_dtype)).compare(x, y), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10.0**-places if places else delta, msg or "", bool(allow_inf))

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        prec, message = self._tolerance(prec, message)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            if x.shape != y.shape:
                return
            self.assertGreater(x.numel(), 0, message)
            x, y = x.cpu(), y.cpu()
            if torch.equal(x.isnan(), y.isnan()):
                self.assertGreaterEqual(gaps(x, y).nan_to_num().max().item(), prec, message)
            return
        if not (is_iterable(x) and is_iterable(y)):
            with contextlib.suppress(TypeError):
                if abs(x - y) >= prec:
                    return
        super().assertNotEqual(x, y, message or None)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: str = ""
    ) -> None:
        if prec is None and x.dtype != torch.bool:
            raise TypeError(f"assertTensorsSlowEqual: prec must be given for {x.dtype}")
        within = Within(0 if x.dtype == torch.bool else prec or 0, False, exact_dtype=True)
        self._fail_on(within.compare(x, y), message)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        if not any(member is obj for member in iterable):
            self.fail(f"the object {obj!r} is not in the iterable")

    def assertExpectedRaises(
        self, exc_type: type[BaseException], call_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        subname = kwargs.pop("subname", None)
        with self.assertRaises(exc_type) as raised:
            call_fn(*args, **kwargs)
        self.assertExpected(str(raised.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        self.assertExpected(re.sub(r"__torch__[^ ]+", "", s), subname)

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Compares with a file under expect/, beside the test. EXPECTTEST_ACCEPT=1 writes it."""
        module = sys.modules[type(self).__module__]
        source = Path(module.__file__ or "").resolve()
        test = self.id().removeprefix(module.__name__)
        suffix = f"-{subname}" if subname else ""
        path = source.parent / "expect" / f"{test.lstrip('.')}{suffix}.expect"
        if expecttest.ACCEPT:
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as draft:
                draft.write_text(s)
        elif not path.exists():
            self.fail(f"{path} is missing; run with EXPECTTEST_ACCEPT=1 to write it")
        self.assertMultiLineEqual(path.read_text(), s)

    def assertWarns(self, call_fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        with _recorded_warnings() as caught:
            call_fn()
        self._fail_on(None if caught else "no warning was given", msg)

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _recorded_warnings() as caught:
            call_fn()
        self._fail_on(f"unexpected warning: {caught[0].message}" if caught else None, msg)

    @contextlib.contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Allows the warnings that match, and fails on any other."""
        with _recorded_warnings() as caught:
            warnings.filterwarnings("ignore", message=regex, category=category)
            yield
        self._fail_on(f"unexpected warning: {caught[0].message}" if caught else None, None)

    def genSparseTensor(
        self,
        size: Sequence[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: str | torch.device = "cpu",
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random COO tensor, with copies of its indices and values."""
        if nnz and not all(size[:sparse_dim]):
            raise ValueError(f"genSparseTensor: size {tuple(size)} cannot hold {nnz} elements")
        extents = torch.tensor(size[:sparse_dim]).unsqueeze(1)
        indices = (torch.rand(sparse_dim, nnz) * extents).long().repeat(1, 1 + is_uncoalesced)
        values = torch.randn(indices.size(1), *size[sparse_dim:])
        tensor = torch.sparse_coo_tensor(
            indices, values, tuple(size), device=device, check_invariants=False
        )
        if not is_uncoalesced:
            tensor = tensor.coalesce()
        indices, values = sparse_parts(tensor)
        return tensor, indices.clone(), values.clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        coalesced = t.coalesce()
        self.assertTrue(coalesced.is_coalesced())
        self.assertEqual(coalesced.to_dense(), t.to_dense())
        positions = [tuple(index) for index in coalesced.indices().t().tolist()]
        self.assertListEqual(positions, sorted(set(positions)))
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()
