"""Another PyTorch, or the real torch_npu, in the same environment."""

import torch

from softnpu._base import installation
from support import run_python

# PyTorch's own call is turned off, so that each case can be staged before autoload() runs.
OPENING = """
import importlib.util, sys, torch, _softnpu_autoload

def assert_untouched():
    assert "softnpu._native" not in sys.modules and not hasattr(torch, "npu")
    assert str(torch.accelerator.current_accelerator()) in ("None", "cuda")

def refusal():
    try:
        import torch_npu
    except ImportError as error:
        assert_untouched()
        return str(error)
"""


def staged(code):
    return run_python(OPENING + code, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_the_native_module_names_its_pytorch():
    release = installation.built_for()
    assert release.count(".") == 2 and torch.__version__.startswith(release)
    installation.refuse_another_pytorch(f"{release}+cu128")


def test_another_pytorch_is_noticed_before_anything_loads():
    result = staged("""
torch.__version__ = "2.99.1+cpu"
_softnpu_autoload.autoload()
assert importlib.util.find_spec("torch_npu") is None
print(refusal())
""")
    for said in (result.stdout, result.stderr):
        assert f"built for PyTorch {installation.built_for()}, and 2.99.1+cpu is" in said
        assert "pip install --force-reinstall" in said


def test_the_real_torch_npu_is_named(tmp_path):
    info = tmp_path / "torch_npu-2.10.0.post2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.10.0.post2\n")
    (info / "RECORD").write_text("torch_npu/__init__.py,,\n")
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").write_text("print('the real one')")
    result = staged(f"""
import os
sys.path.insert(0, {str(tmp_path)!r})
os.environ["SOFTNPU_DISABLE"] = "1"
_softnpu_autoload.autoload()
del os.environ["SOFTNPU_DISABLE"]
_softnpu_autoload.autoload()
assert "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu")
sys.path.append(sys.path.pop(0))
print(refusal())
""")
    for said in (result.stdout, result.stderr):
        assert said.count(f"the real torch-npu 2.10.0.post2 is installed in {tmp_path}") == 1
        assert "pip uninstall torch-npu torch-softnpu" in said


def test_the_checker_names_another_pytorch_and_stops_the_program(tmp_path):
    (tmp_path / "long.py").write_text("import time; time.sleep(1000)")
    result = staged(f"""
from softnpu import cli
torch.__version__ = "2.99.1+cpu"
assert cli.main(["check", {str(tmp_path / "long.py")!r}]) == 2
""")
    assert result.stderr.startswith("softnpu check: SoftNPU was built for PyTorch")


def test_a_submodule_of_a_disabled_torch_npu_loads_nothing():
    code = """
try:
    import torch_npu.profiler
except ImportError as error:
    print(error)
assert_untouched()
"""
    assert "SOFTNPU_DISABLE" in run_python(OPENING + code, SOFTNPU_DISABLE="1").stdout
