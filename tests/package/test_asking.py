"""The device comes when a program asks for it, and changes no program that does not."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
import torch

import torch_npu
from support import UNASKED, environment_with, run_python

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]


def output_of(*command, cwd=None, **variables):
    environment = environment_with(**{**UNASKED, **variables})
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def python_without_softnpu(tmp_path):
    """Of an environment that has every package of this one, but for SoftNPU."""
    venv.create(tmp_path, symlinks=True)
    ours = {file.parts[0] for file in importlib.metadata.files("torch-softnpu")}
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in ours:
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "bin" / "python"


def test_cpu_programs_get_the_same_bits_as_without_the_package(python_without_softnpu):
    absent = "import importlib.util; print(importlib.util.find_spec('softnpu'))"
    assert output_of(python_without_softnpu, "-c", absent) == "None\n"
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONHASHSEED": "0"}
    expected, actual = (
        output_of(python, TESTS / "programs" / "cpu_only.py", **variables)
        for python in (python_without_softnpu, sys.executable)
    )
    assert "raised" not in expected and sum(x[0] != " " for x in expected.splitlines()) >= 12
    assert actual == expected


# Each statement runs in a forked child of one interpreter, which has imported torch alone.
EACH_IN_A_CHILD = """
import importlib.util, io, os, subprocess, sys, threading, traceback
assert importlib.util.find_spec("torch_npu") is None
import torch, torch.distributed as dist

def probes():
    return {
        bool(importlib.util.find_spec("torch_npu")),
        hasattr(torch, "npu"),
        torch.npu.is_available(),
        torch.npu.device_count() > 0,
        torch.accelerator.is_available(),
    }

def probe_of_a_child():
    code = "import importlib.util; print(bool(importlib.util.find_spec('torch_npu')))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

assert probes() == {False} and probe_of_a_child() == "False" and not torch.ones(1).is_npu
for statement in STATEMENTS:
    if not os.fork():
        try:
            exec(statement)
            assert probes() == {True} and probe_of_a_child() == "True"
            assert (torch.ones(2).npu() + 1).tolist() == [2, 2]
        except BaseException:
            print(statement, traceback.format_exc(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, statement
"""


def assert_each_asks(*statements):
    code = f"STATEMENTS = {[textwrap.dedent(each) for each in statements]!r}{EACH_IN_A_CHILD}"
    result = run_python(code, **UNASKED, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    assert not result.stdout and "SoftNPU" not in result.stderr, result.stdout + result.stderr


def test_every_way_of_naming_the_device_brings_it():
    assert_each_asks(
        "import torch_npu",
        "from torch.npu.amp import autocast",
        "import torchair; torchair.CompilerConfig()",
        "assert torch.ones(1, device='npu:1').device == torch.device('npu', 1)",
        "assert torch.ones(1).to('npu').is_npu",
        "assert torch.ones(1).npu(1).device.index == 1",
        "assert torch.ones(1).untyped_storage().npu().is_npu",
        "assert torch.nn.Linear(1, 1).npu().weight.is_npu",
        "assert torch.nn.Linear(1, 1).to(device='npu').weight.is_npu",
        "torch.set_default_device('npu'); assert torch.ones(1).is_npu",
        "torch.npu.set_device(1); assert torch.npu.current_device() == 1",
        "name = 'npu'; getattr(torch, name).synchronize()",
        "getattr(torch, 'npu').synchronize()",
        "held = torch.npu.is_available; torch.Generator('npu'); assert held()",
        "with torch.autocast('npu'): assert torch.is_autocast_enabled('npu')",
        "assert torch.ops.npu.npu_swiglu(torch.ones(1, 4).npu()).shape == (1, 2)",
        "torch.compile(lambda x: x + 1, backend='npugraphs')",
        "torch.compile(lambda x: x.to('npu') + 1, backend='aot_eager')(torch.ones(1))",
        "dist.init_process_group('hccl', store=dist.HashStore(), rank=0, world_size=1)",
        """
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_device_mesh("npu", (1,))
        dist.all_reduce(torch.ones(1).npu())
        """,
        "import softnpu; softnpu.check().__enter__()",
        "os.environ['SOFTNPU_DEVICES'] = '2'; assert torch.accelerator.device_count() == 2",
        """
        os.environ["SOFTNPU_CHIP"] = "Ascend310P3"
        weight = torch.nn.Conv2d(1, 1, 1).to("npu").weight
        assert torch.ops.npu.get_npu_format(weight) == 4  # FRACTAL_Z
        """,
        """
        from concurrent.futures import ThreadPoolExecutor
        ways = [lambda x: x.npu(), lambda x: x.to("npu"), lambda x: torch.npu.Stream()] * 3
        list(ThreadPoolExecutor(9).map(lambda way: way(torch.ones(1)), ways))
        """,
    )


def test_the_device_can_come_after_work_on_the_cpu():
    assert_each_asks("""
        def train(device):
            torch.manual_seed(0)
            model, x = torch.nn.Linear(3, 1).to(device), torch.randn(4, 3).type("torch.FloatTensor")
            optimizer = torch.optim.Adam(model.parameters())
            with torch.profiler.profile():
                torch.compile(model, backend="aot_eager")(x.to(device)).sum().backward()
            optimizer.step()
            return model.weight
        assert torch.get_device_module() is torch.cpu
        expected, actual = train("cpu"), train("npu")
        torch.testing.assert_close(actual.cpu(), expected)
        assert torch.get_device_module() is torch.npu
        assert actual.type() == "torch.npu.FloatTensor"
        assert actual.type("torch.npu.HalfTensor").dtype == torch.half
    """)


def test_a_seed_from_before_the_device_came_holds():
    program = """
        from torch import manual_seed, rand
        manual_seed(1)
        manual_seed(7)
        print(rand(3, device="npu").tolist(), rand(3, device="npu:1").tolist())
    """
    torch.manual_seed(7)
    expected = [torch.rand(3, device=device).tolist() for device in ("npu:0", "npu:1")]
    assert run_python(program, **UNASKED).stdout.strip() == "{} {}".format(*expected)


def test_a_checkpoint_of_the_device_brings_it(tmp_path):
    values = torch.arange(800.0).view(20, 40)
    tiled = torch_npu.npu_format_cast(values.npu(), torch_npu.Format.FRACTAL_NZ)
    torch.save(tiled, tmp_path / "zip")
    torch.save(tiled, tmp_path / "plain", _use_new_zipfile_serialization=False)
    assert_each_asks(
        *(
            f"""
            expected, path = torch.arange(800.0).view(20, 40), {str(tmp_path / name)!r}
            assert torch.equal(torch.load(path, map_location="cpu"), expected)
            assert probes() == {{False}}
            loaded = torch.load(path, map_location={location})
            assert torch.equal(loaded.cpu(), expected)
            assert torch.ops.npu.get_npu_format(loaded) == 29
            """
            for name in ("zip", "plain")
            for location in ("None", "'npu:1'", "lambda storage, _: storage.npu()")
        )
    )


PROBE = "import importlib.util; print(bool(importlib.util.find_spec('torch_npu')))"


@pytest.mark.parametrize(
    ("settings", "asks"),
    [
        *((each, True) for each in ("ENABLE=1", "CHECK=on", "CHIP=Ascend310P3", "DEVICES=0")),
        *((each, True) for each in ("MEMORY=1g", "RULES=off", "ISA=portable")),
        *((each, False) for each in ("ENABLE=0", "CHECK=0", "CHIP=", "DISABLE=0")),
        ("ENABLE=1 DISABLE=1", False),
    ],
)
def test_settings_ask(settings, asks):
    variables = dict(f"SOFTNPU_{each}".split("=") for each in settings.split())
    assert output_of(sys.executable, "-c", PROBE, **variables) == f"{asks}\n"


@pytest.mark.parametrize("disable", ["0", "1"])
def test_run_and_env_ask_unless_the_device_is_disabled(disable, tmp_path):
    report = f"{PROBE}; import os; print('ASCEND_HOME_PATH' in os.environ)"
    script = '"$0" -m softnpu run "$0" -c "$1"; eval "$("$0" -m softnpu env)"; "$0" -c "$1"'
    variables = {"SOFTNPU_DISABLE": disable, "TMPDIR": str(tmp_path), "ASCEND_HOME_PATH": None}
    said = output_of("sh", "-c", script, sys.executable, report, **variables)
    assert said.split() == [str(disable == "0")] * 4


@pytest.mark.parametrize("option", ["--npu-strict", "--npu-chip=all", "-q"])
def test_the_pytest_options_ask_before_conftest_is_read(option, tmp_path):
    (tmp_path / "conftest.py").write_text(PROBE)
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    said = output_of(sys.executable, "-m", "pytest", "-s", option, cwd=tmp_path)
    assert said.startswith(str(option != "-q"))


LIBRARIES = {
    "tries": "try:\n    import torch_npu\n    FOUND = True\nexcept ImportError:\n    FOUND = False",
    "suppresses": "import contextlib\nFOUND = False\nwith contextlib.suppress(ImportError):\n"
    "    from torch_npu import npu\n    FOUND = True",
    "looks": "import functools, importlib.util\n@functools.lru_cache\ndef is_npu_available():\n"
    "    return bool(importlib.util.find_spec('torch_npu'))\nFOUND = is_npu_available()",
    "needs": "try:\n    import torch_npu\nexcept ImportError:\n    raise SystemExit('no card')",
}


@pytest.fixture
def with_libraries(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (folder / f"{name}.py").write_text(source)
    return lambda code: run_python(code, **UNASKED, PYTHONPATH=str(folder))


def test_a_library_that_probes_is_told_no_and_one_that_needs_the_device_gets_it(with_libraries):
    result = with_libraries("""
        import sys, tries, suppresses, looks
        assert not (tries.FOUND or suppresses.FOUND or looks.FOUND or "torch" in sys.modules)
        import needs, torch
        assert torch.npu.is_available() and looks.is_npu_available()
    """)
    assert "looks and suppresses and tries looked for an NPU before this program" in result.stderr


def test_the_order_of_a_programs_imports_does_not_matter(with_libraries):
    result = with_libraries("""
        import looks
        from tries import FOUND
        import os.path as path, torch
        import torch_npu
        assert looks.FOUND and FOUND
    """)
    assert result.stderr == ""
