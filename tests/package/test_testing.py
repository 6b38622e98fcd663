"""torch_npu.testing: each assert passes and fails where upstream's does."""

import json
import math
import unittest
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torch_npu
from support import run_python
from torch_npu.testing import common_utils, decorator, testcase
from torch_npu.testing.common_utils import test_2args_broadcast  # must not be collected

case = testcase.TestCase()
t = torch.tensor
NAN, INF = math.nan, math.inf


def with_outliers(count, size=10_000):
    values = np.ones(size, np.float32)
    values[:count] = 2
    return values, np.ones(size, np.float32)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (t([1.0, NAN]), t([1.00005, NAN]), {}),
        (t([1e6]), t([1e6 + 50]), {}),  # relatively close
        (t([0.0]), t([5e-5]), {}),  # absolutely close
        (t([1.0]).half(), t([1.001]).half(), {}),
        (t([1.0]).bfloat16(), t([1.01]).bfloat16(), {"prec16": 0.01}),
        (t([1.0], dtype=torch.float64), t([1.0]), {"auto_trans_dtype": True}),
        (*with_outliers(1), {}),
        ([t([1]), t([2])], (t([1]),), {}),  # lengths are not compared
        (t([1, 2]), [1, 2], {}),
        (torch.Size([2, 3]), (2, 3), {}),
        (torch_npu.Format.FRACTAL_NZ, 29, {}),
        (np.float32(1), np.float32(1), {}),
        (np.zeros(0), np.zeros(0), {}),
        (t([1.0], requires_grad=True), t([1.0]), {}),
    ],
)
def test_rtol_equal_accepts(x, y, options):
    case.assertRtolEqual(x, y, **options)


@pytest.mark.parametrize(
    ("x", "y", "text"),
    [
        (t([1.0]), t([1.001]), "result error"),
        (*with_outliers(2), "result error"),
        (t([True]), t([False]), "result error"),
        (t([INF]), t([INF]), "result error"),
        (t([NAN, 1]), t([1, NAN]), "NaNs"),
        (t([1.0]).bfloat16(), t([1.1]).bfloat16(), "result error"),
        (t([1.0]), t([[1.0]]), "shape error"),
        (t([1.0]), t([1.0]).half(), "dtype error"),
        (t([1.0]), t([1.0]).bfloat16(), "dtype error"),
        (1, 1.0, "dtype error"),
        (t([1j]), t([1j]), "dtype error"),
        (t([1.0]), np.ones(1, np.float32), "dtype error"),
        ([t([1]), t([2])], [t([1]), t([3])], "result error"),
    ],
)
def test_rtol_equal_rejects(x, y, text):
    with pytest.raises(AssertionError, match=f"{text}.* : why"):
        case.assertRtolEqual(x, y, message="why")


def quantized(scale):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(t([1.0, 2.0]) * scale, scale, 0, torch.qint8)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (1, t(1.000001), {}),
        (np.True_, t(True), {}),
        (INF, INF, {"allow_inf": True}),
        (t([1.0, NAN]), t([1, NAN]).double(), {}),
        (t([1.0, INF]), t([1.0, INF]), {"allow_inf": True}),
        (t([1], dtype=torch.uint8), t([2], dtype=torch.uint8), {"prec": 1}),
        (t([True]), t([1]), {}),
        (t([1j]), t([1j]), {}),
        (torch.empty(0, 2), torch.empty(0, 2), {}),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse(), {}),
        (quantized(0.5), quantized(0.5), {}),
        ({"a": t(1), "b": "x"}, {"b": "x", "a": 1}, {}),
        ([2, 3], torch.Size([2, 3]), {}),
        (t([1, 2]), np.array([1, 2]), {}),
        (torch.half, torch.float16, {}),
        (None, None, {}),
    ],
)
def test_equal_accepts(x, y, options):
    case.assertEqual(x, y, **options)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (1, 1.001, {}),
        (1, None, {}),
        (NAN, NAN, {}),
        (INF, INF, {}),
        (t([INF]), t([INF]), {}),
        (t([INF, 1]), t([1, INF]), {"allow_inf": True}),
        (t([NAN]), t([1.0]), {}),
        (t([1e6]), t([1e6 + 1]), {}),  # the tolerance is absolute
        (t([2**60]), t([2**60 + 1]), {}),
        (t([1], dtype=torch.int8), t([2], dtype=torch.int8), {}),
        (t([1.0]), t([1.0]).half(), {"exact_dtype": True}),
        (t([1.0]), t([[1.0]]), {}),
        (torch.eye(2), torch.eye(2).to_sparse(), {}),
        (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse(), {}),
        (quantized(0.5), quantized(0.25), {}),
        (OrderedDict(a=1, b=1), OrderedDict(b=1, a=1), {}),
        ({"a": 1}, {"b": 1}, {}),
        ([1, 2], [1], {}),
        ("ab", "ac", {}),
        ({1}, {2}, {}),
    ],
)
def test_equal_rejects(x, y, options):
    with pytest.raises(AssertionError, match="why"):
        case.assertEqual(x, y, "why", **options)


def test_devices_may_differ():
    values = torch.randn(3, 20)
    tiled = torch_npu.npu_format_cast(values.npu(), 29)
    for check in (case.assertEqual, case.assertRtolEqual):
        check(tiled, values)
        with pytest.raises(AssertionError):
            check(values + 1, tiled)


def warn():
    warnings.warn("careful", UserWarning, stacklevel=1)


def allowing(regex):
    with case.maybeWarnsRegex(UserWarning, regex):
        warn()


@pytest.mark.parametrize(
    ("check", "passing", "failing"),
    [
        (case.assertNotEqual, (t([1.0]), t([1.1])), (t([1.0]), t([1.000001]))),
        (case.assertNotEqual, (t([NAN]), t([1.0])), (t([]), t([]))),
        (case.assertNotEqual, ("a", "b"), ([1], [1])),
        (case.assertNotEqual, (None, 1), (1, 1)),
        (case.assertAlmostEqual, (1, 1.001, 2), (1, 1.001, 4)),
        (case.assertTensorsSlowEqual, (t([1]), t([2]), 1), (t([1]), t([1.0]), 1)),
        (case.assertObjectIn, (case, [1, case]), ([], [[]])),
        (case.assertWarns, (warn,), (list,)),
        (case.assertNotWarn, (list,), (warn,)),
        (allowing, ("care",), ("other",)),
    ],
)
def test_other_asserts(check, passing, failing):
    check(*passing)
    with pytest.raises(AssertionError):
        check(*failing)


def test_sparse_helpers():
    tensor, indices, values = case.genSparseTensor((4, 5, 2), 2, 6, is_uncoalesced=True)
    assert indices.shape == (2, 12) and values.shape == (12, 2) and not tensor.is_coalesced()
    expected = torch.zeros(4, 5, 2).index_put(tuple(indices), values, accumulate=True)
    torch.testing.assert_close(case.safeToDense(tensor), expected)


def test_created_tensors():
    np.random.seed(0)
    expected = np.random.uniform(-3, 3, (2, 20)).astype(np.float16)
    np.random.seed(0)
    cpu, npu = common_utils.create_common_tensor([np.float16, 29, (2, 20), "ignored"], -3, 3)
    assert np.array_equal(cpu, expected) and torch.equal(npu.cpu(), cpu)
    assert torch_npu.get_npu_format(npu) == 29
    assert common_utils.create_common_tensor([bool, -1, 3], 0, 1, "npu:1")[1].device.index == 1
    assert common_utils.create_common_tensor([np.int32, 2, ()], 1, 9)[1].shape == ()

    cpu, npu = common_utils.create_dtype_tensor((50, 50), torch.int64, 29, -1, 2, no_zero=True)
    assert cpu.dtype == torch.int32 and cpu.unique().tolist() == [-1, 1, 2]
    assert torch.equal(npu.cpu(), cpu) and torch_npu.get_npu_format(npu) == 2


def test_operators_in_a_profile():
    def profile(*keys):
        return SimpleNamespace(key_averages=lambda: [SimpleNamespace(key=key) for key in keys])

    check = common_utils.check_operators_in_prof
    assert check(["a"], profile("cached_a", "b"), ["c"]) is True
    assert check(["a"], profile("ab")) is False
    assert check(["a"], profile("a", "b"), ["b"]) is False
    assert check(["a"], profile()) is None


def test_small_helpers():
    for cpu, npu in test_2args_broadcast(torch.add):
        assert cpu.shape == (2, 3, 4, 5) and np.array_equal(cpu, npu)
    with common_utils.freeze_rng_state():
        first = torch.rand(3)
    assert torch.equal(torch.rand(3), first)
    indices = [list(common_utils.iter_indices(torch.ones(size))) for size in [(), (2,), (1, 2)]]
    assert indices == [[], [0, 1], [(0, 0), (0, 1)]]
    assert 0 < common_utils.get_cycles_per_ms() < math.inf


@pytest.mark.parametrize(
    ("condition", "runs"),
    [
        (common_utils.SupportedDevices(["Ascend910B", "Ascend950"]), True),
        (common_utils.SupportedDevices(["Ascend910A", "Ascend910_93"]), False),
        (common_utils.SkipIfNotGteCANNVersion("8.3.RC1"), True),
        (common_utils.SkipIfNotGteCANNVersion("9.1.0.beta2"), True),
        (common_utils.SkipIfNotGteCANNVersion("9.1.0"), True),
        (common_utils.SkipIfNotGteCANNVersion("9.10.0"), False),
        (common_utils.SkipIfNotGteCANNVersion("8.5.0", module="DRIVER"), False),
        (common_utils.SkipIfNotRegistered(), False),
    ],
)
def test_skips(condition, runs):
    result = unittest.TestResult()
    unittest.FunctionTestCase(condition(list)).run(result)
    assert result.wasSuccessful() and len(result.skipped) == (not runs)


def tests_of(cls):
    return {name: getattr(cls(), name)() for name in dir(cls) if name.startswith("test")}


tests_of.__test__ = False


def test_instantiate_tests():
    @decorator.instantiate_tests
    class Suite:
        @decorator.Dtypes(torch.half, torch.int32)
        @decorator.Formats(torch_npu.Format.FRACTAL_NZ)
        def test_both(self, device, npu_format, dtype):
            return device, npu_format, dtype

        def test_plain(self):
            return "untouched"

    assert tests_of(Suite) == {
        "test_both_float16_29": ("npu", 29, torch.half),
        "test_both_int32_29": ("npu", 29, torch.int32),
        "test_plain": "untouched",
    }


def test_instantiate_ops_tests():
    add = SimpleNamespace(name="add", dtypesIfNPU=[torch.half], formats=[0, 3])

    @decorator.instantiate_ops_tests([add])
    class Suite:
        def test_op(self, dtype, npu_format, op):
            return dtype, npu_format, op

    assert tests_of(Suite) == {f"test_op_add_float16_{f}": (torch.half, f, add) for f in (0, 3)}


def test_misused_decorators():
    for misuse in (decorator.Dtypes, decorator.Formats, lambda: decorator.Dtypes("float")):
        with pytest.raises(RuntimeError):
            misuse()
    ambiguous = decorator.Dtypes(torch.half)(lambda self, dtype, out_dtype: None)
    with pytest.raises(RuntimeError, match="more than one parameter"):
        decorator.instantiate_tests(type("Suite", (), {"test": ambiguous}))


def test_a_file_of_tests_runs_with_expect_files_and_baselines(tmp_path):
    (tmp_path / "expect").mkdir()
    (tmp_path / "expect" / "Suite.test_text-key.expect").write_text("'missing'")
    baselines = tmp_path / "baselines.json"
    baselines.write_text(json.dumps({"__main__.Suite.test_slow": 1e-9}))
    script = tmp_path / "suite.py"
    script.write_text("""
import torch
from torch_npu.testing.testcase import TestCase, run_tests
assert not torch.npu.is_initialized()

class Suite(TestCase):
    def test_text(self):
        self.assertExpectedRaises(KeyError, {}.pop, "missing", subname="key")

    def test_slow(self):
        assert (self.npu_device, torch.npu.current_device()) == ("npu:2", 2)
        assert torch.initial_seed() == 7

run_tests()
""")
    result = run_python(
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')",
        check=False,
        SET_NPU_DEVICE="2",
        SEED="7",
        PERF_TEST_ENABLE="on",
        PERF_BASELINE_FILE=str(baselines),
    )
    assert "FAILED (failures=1)" in result.stderr and "1.2 times the baseline" in result.stderr
    assert json.loads(baselines.read_text())["__main__.Suite.test_text"] > 0


def test_device_generic_tests_of_pytorch_run_on_npu(tmp_path):
    disabled = tmp_path / "disabled.json"
    tags = {"test_off_npu": "A2", "test_on_npu": "910A"}
    disabled.write_text(json.dumps({f"{k} (__main__.Suite)": ["", [v]] for k, v in tags.items()}))
    result = run_python(
        """
        import unittest, torch, torch_npu.testing
        from torch.testing._internal import common_utils
        from torch.testing._internal.common_device_type import (
            instantiate_device_type_tests, onlyCUDA)
        from torch.testing._internal.distributed import fake_pg
        assert common_utils.TEST_CUDA
        assert "npu" in torch.distributed.Backend.backend_capability["fake"]

        class Suite(common_utils.TestCase):
            @onlyCUDA
            def test_on(self, device):
                print("ran on", torch.ones(1, device=device).device)

            def test_off(self, device):
                raise AssertionError

        instantiate_device_type_tests(Suite, globals())
        unittest.main()
        """,
        DISABLED_TESTS_FILE=str(disabled),
    )
    assert result.stdout == "ran on npu:0\n" and "OK (skipped=1)" in result.stderr
