"""What users' code and files depend on stays as it is. test_saving.py opens a checkpoint."""

import csv
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from softnpu.checker import config, recording
from torch_npu.profiler.profiler import analyse

TESTS = Path(__file__).parents[1]
STORED = TESTS / "data" / "stored-0.1"


def test_the_surface_is_as_pinned():
    command = [sys.executable, "-m", "surface", "--check"]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)


def test_a_stored_configuration_and_baseline_open():
    torch.npu.synchronize()
    with recording.checking(config.read(STORED / "config.toml")) as report:
        runpy.run_path(str(STORED / "program.py"))
    assert ([finding.rule for finding in report.findings], report.silenced) == (
        ["unwritten-read"],
        2,
    )
    assert report.strict and set(report.chips) == {"Ascend910B1", "Ascend310P3"}


def test_a_stored_recording_opens(tmp_path):
    raw = tmp_path / "worker_1_1_ascend_pt" / "FRAMEWORK"
    raw.mkdir(parents=True)
    shutil.copy(STORED / "softnpu_recording.json", raw)
    analyse(str(tmp_path))
    with (raw.parent / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv").open(newline="") as file:
        assert [row["Type"] for row in csv.DictReader(file)][-1] == "Sin"
