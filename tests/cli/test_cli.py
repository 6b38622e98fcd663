"""The `softnpu` command."""

import os
import re
import subprocess
import sys

import pytest
import torch

from softnpu import cli
from support import run_python


def softnpu(*arguments, **environment):
    code = f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_module('softnpu')"
    return run_python(code, check=False, **environment)


def test_no_command_lists_the_commands(capsys):
    assert cli.main([]) == 0
    assert re.search(r"info +print.*demo +train", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["inf"])
    assert "invalid choice" in capsys.readouterr().err


def test_info_shows_the_settings_in_force():
    result = softnpu(
        "info", SOFTNPU_CHIP=" ascend910b4", SOFTNPU_MEMORY="128MiB", SOFTNPU_ISA="portable"
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows = [f"PyTorch +{re.escape(torch.__version__)}", "Chip +Ascend910B4, 20 cube", "Devices +8"]
    for row in [*rows, "Memory +128 MiB each", "Instruction set +portable"]:
        assert re.search(f"^{row}", result.stdout, re.MULTILINE), result.stdout


@pytest.mark.parametrize(
    ("variable", "value", "text"),
    [
        ("SOFTNPU_CHIP", "Ascend9I0B", "Ascend910B1"),
        ("SOFTNPU_DISABLE", "1", "off"),
        ("ASCEND_RT_VISIBLE_DEVICES", "", "device"),
    ],
)
def test_no_device_is_explained_without_a_traceback(variable, value, text):
    result = softnpu("demo", **{variable: value})
    assert (result.returncode, result.stdout) == (1, "")
    assert variable in result.stderr and text in result.stderr and "Traceback" not in result.stderr


def test_so_is_too_little_memory():
    result = softnpu("demo", SOFTNPU_MEMORY="2MiB")
    assert result.returncode == 1 and result.stderr.startswith("softnpu: NPU out of memory")


def test_a_reader_that_has_gone_ends_a_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "softnpu", "demo"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, "")


def test_demo():
    result = softnpu("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert "-> tensor([1, 1, 2, 3, 4, 5, 6, 9], device='npu:0')" in result.stdout
    assert "9 weights are now FRACTAL_NZ" in result.stdout

    rows = re.findall(r"row (\d+) \|(.*)", result.stdout)
    assert len(rows) == 8
    for row, cells in rows:
        columns = [0, 1, 2, 15, 16, 17, 18, 19]
        offsets = [((column // 16 * 32) + int(row)) * 16 + column % 16 for column in columns]
        assert [int(cell) for cell in re.findall(r"\d+", cells)] == offsets

    agreeing = [int(count) for count in re.findall(r"(\d+) of 512 answers agree", result.stdout)]
    assert len(agreeing) == 2 and min(agreeing) >= 510
    assert len(re.findall(r" ms +[\d.]+ ms +[\d.]+x", result.stdout)) == 3
    assert re.search(r"error\[stream-race\].*\n --> prefetch.py:5", result.stdout)


@pytest.mark.parametrize(
    ("module", "arguments", "text"),
    [
        ("softnpu.cli", ["check", "--explain", "stream-race"], "It holds on every chip."),
        ("softnpu.cli", ["env"], "export ASCEND_HOME_PATH="),
        ("softnpu.host.smi", ["info"], "310P3"),
    ],
)
def test_what_reads_only_tables_does_not_load_torch(module, arguments, text, tmp_path):
    code = f"""
        import pathlib, sys, softnpu.pytest_plugin, {module} as command
        assert command.main({arguments}) == 0
        assert not {{"torch", "torch_npu", "numpy", "softnpu._native"}} & set(sys.modules)
        assert "libtorch" not in pathlib.Path("/proc/self/maps").read_text()
    """
    assert text in run_python(code, SOFTNPU_CHIP="Ascend310P3", TMPDIR=str(tmp_path)).stdout
