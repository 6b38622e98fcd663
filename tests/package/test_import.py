"""What importing does, and leaves undone."""

import pytest
import torch

import torch_npu
from support import run_python

WORKS = """
import sys
assert torch.npu is sys.modules["torch_npu"].npu and torch.npu.is_available()
assert not torch.npu.is_initialized()
assert not {"torch._dynamo", "torch._inductor", "sympy", "expecttest"} & set(sys.modules)
assert not {"torch_npu.optim", "torch_npu.profiler"} & set(sys.modules)
assert sys.modules["torch_npu"].optim.NpuFusedSGD and sys.modules["torch_npu"].profiler.profile
assert (torch.ones(2).npu() + 1).tolist() == [2, 2] and torch.npu.is_initialized()
"""


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [
        ("import torch", "1"),
        ("import torch_npu, torch", "1"),
        ("import torch; assert not hasattr(torch, 'npu'); import torch_npu", "0"),
    ],
)
def test_import_orders(imports, autoload):
    result = run_python(imports + WORKS, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert result.stderr == ""


def test_softnpu_alone_does_not_import_torch():
    run_python("import softnpu, softnpu.cli, sys; assert 'torch' not in sys.modules")


def test_disabled():
    run_python(
        """
        import sys, torch, torch_npu
        from torch_npu.contrib import transfer_to_npu
        assert not hasattr(torch, "npu") and not hasattr(torch.Tensor, "npu")
        assert str(torch.accelerator.current_accelerator()) in ("None", "cuda")
        assert not torch.cuda.is_available()
        assert "softnpu._native" not in sys.modules
        assert not torch_npu.npu.is_available() and torch_npu.npu.device_count() == 0
        """,
        SOFTNPU_DISABLE=" True ",
    )


def test_a_bad_value_of_disable_is_named_at_first_use():
    code = "import torch; print('imported'); torch.ones(1, device='npu')"
    result = run_python(code, check=False, SOFTNPU_DISABLE="maybe")
    assert result.stdout == "imported\n"
    assert "SOFTNPU_DISABLE" in result.stderr and "maybe" in result.stderr


def test_a_failure_breaks_only_the_explicit_import():
    code = """
        import warnings
        warnings.simplefilter("error", RuntimeWarning)
        import torch
        print(hasattr(torch, "npu"))
        import torch_npu
    """
    result = run_python(code, check=False, TORCH_TRANSFER_TO_NPU="2")
    assert result.stdout == "False\n" and "SoftNPU did not load" in result.stderr
    assert "ValueError: TORCH_TRANSFER_TO_NPU takes 0 or 1, got '2'" in result.stderr


def test_another_backend_keeps_its_slot():
    code = """
        import torch, _softnpu_autoload
        torch.utils.rename_privateuse1_backend("other")
        _softnpu_autoload.autoload()
        import torch_npu
    """
    result = run_python(code, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "Two accelerators cannot be used" in result.stderr
    assert "did not load" not in result.stderr


def test_submodules_have_one_identity_under_both_names():
    from torch.npu.amp.grad_scaler import GradScaler

    assert GradScaler is torch_npu.npu.amp.GradScaler


def test_versions_and_codes():
    assert torch.__version__.startswith(torch_npu.__version__)
    assert torch.version.cann == torch_npu.utils.get_cann_version() == "9.1.0"
    assert (torch_npu.float16, torch_npu.int4, torch_npu.hifloat8) == (257, 285, 290)


def test_operators_live_on_torch_npu_and_torch_points_there():
    assert torch_npu.get_storage_size(torch.ones(3, device="npu")) == 3
    with pytest.raises(RuntimeError, match=r"torch_npu\.npu_format_cast"):
        torch.npu_format_cast(torch.ones(2, 2, device="npu"), 29)
