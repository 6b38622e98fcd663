"""npu-smi and the rest of what `softnpu run` and `softnpu env` give."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

from softnpu import cli
from softnpu.host import acl
from softnpu.host import smi as _smi
from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions

SOFTNPU = [sys.executable, "-m", "softnpu"]

JOB = """
import importlib.metadata, json, os, pathlib, subprocess, sys
import acl, torch
from acl.rt import memcpy

torch.npu.set_device(0)
kept = torch.empty(30 << 20, dtype=torch.uint8, device="npu:1")
torch.empty(50 << 20, dtype=torch.uint8, device="npu:1")
torch.npu.empty_cache()
if os.fork() == 0:
    sys.exit()  # a child's exit must not take its parent off the list
os.wait()
(info,) = pathlib.Path(os.environ["ASCEND_HOME_PATH"]).rglob("ascend_*_install.info")
print(json.dumps({
    "arguments": sys.argv[1:],
    "megabytes": torch.npu.memory_reserved(1) >> 20,
    "acl": [acl.rt.get_device_count(), acl.get_soc_name()],
    "version": importlib.metadata.version("torch_npu"),
    "cann": info.read_text(),
    "smi": subprocess.check_output(["npu-smi", "info"], text=True),
}), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    folder = tmp_path / """a b'c"d $HOME `e`"""
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name in ("SOFTNPU_PROCESS_DIR", "PIP_NO_BINARY"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def smi(monkeypatch, capsys):
    def output(arguments, chip="Ascend910B3", devices=2, folder=None, status=0):
        monkeypatch.setattr(
            _smi, "_read_devices", lambda: _smi.Machine(chip, devices, 64 << 30, folder)
        )
        assert _smi.main(arguments.split()) == status
        return "".join(capsys.readouterr())

    return output


def fields(text):
    pairs = (line.partition(" : ") for line in text.splitlines())
    return {key.strip(): value for key, colon, value in pairs if colon}


def test_a_job_under_softnpu_run(awkward, smi):
    settings = {"ASCEND_RT_VISIBLE_DEVICES": "1,3", "SOFTNPU_DEVICES": "4"}
    arguments = ["--torch-npu", "a b", "'\"$x"]
    with subprocess.Popen(
        [*SOFTNPU, "run", sys.executable, "-c", JOB, *arguments],
        env={**os.environ, **settings, "SOFTNPU_CHIP": "Ascend910B4"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        seen = json.loads(job.stdout.readline())
        (folder,) = awkward.glob("*/processes")
        alive = smi("info -t proc-mem -i 3", devices=4, folder=folder)
        job.kill()
    assert not list(folder.iterdir())
    assert seen["arguments"] == arguments and seen["acl"] == [[2, 0], "Ascend910B4"]
    assert seen["version"] == torch.__version__.partition("+")[0]
    assert "\nversion=9.1.0\n" in seen["cann"]

    assert {len(line) for line in seen["smi"].splitlines()} == {98}
    assert re.findall(r"^\| (\d) +910B4 ", seen["smi"], re.M) == list("0123")
    rows = re.findall(r"^\| (\d) +0 +\| (\d+) +\| \S+ +\| (\d+)", seen["smi"], re.M)
    assert 30 <= seen["megabytes"] < 50
    assert rows == [("1", str(job.pid), "0"), ("3", str(job.pid), str(seen["megabytes"]))]
    assert re.findall(r"(\d+) */ 32768", seen["smi"]) == ["0", "0", "0", str(seen["megabytes"])]
    assert re.findall(r"No running processes found in NPU (\d)", seen["smi"]) == ["0", "2"]

    assert re.search(rf"Process id:{job.pid} .*\n\tChip ID +: 0", alive)
    assert "No process" in smi("info -t proc-mem -i 3", devices=4, folder=folder)


def test_env_survives_a_shell_and_a_second_eval(awkward):
    show = 'printf "%s\\n" "$PATH" "$(command -v npu-smi)" "$ASCEND_HOME_PATH"; npu-smi -v'
    script = f'eval "$("$@" env --torch-npu 2.1)"; eval "$("$@" env)"; {show}'
    shown = subprocess.check_output(["sh", "-c", script, "sh", *SOFTNPU], text=True)
    path, command, home, version = shown.splitlines()
    assert path == f"{Path(command).parent}:{os.environ['PATH']}"
    assert Path(home).is_dir() and Path(home).is_relative_to(awkward) and "SoftNPU" in version


@pytest.mark.parametrize(
    ("command", "status"),
    [(["--", "sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE)],
)
def test_run_ends_as_its_command_does(awkward, command, status):
    assert subprocess.run([*SOFTNPU, "run", *command]).returncode == status


def test_mistakes_are_explained(awkward, capsys):
    missing = subprocess.run([*SOFTNPU, "run", "no such program"], capture_output=True, text=True)
    assert missing.returncode == 127 and "cannot run no such program" in missing.stderr
    assert cli.main(["run"]) == 1 and "needs a command" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["env", "--torch-npu", "../1"])
    next(awkward.iterdir()).chmod(0o777)
    assert cli.main(["env"]) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and "not a version" in printed.err and "yours alone" in printed.err


@pytest.mark.parametrize("claimed", ["2.10.0.post2", "2.9.0"])
def test_pip_never_takes_the_real_package(awkward, tmp_path, claimed):
    name = "torch_npu-2.10.0.post2"
    with zipfile.ZipFile(tmp_path / f"{name}-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: torch_npu\nVersion: 2.10.0.post2\n"
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "-f", tmp_path]
    result = subprocess.run(
        [*SOFTNPU, "run", "--torch-npu", claimed, *pip, "torch-npu==2.10.0.post2"],
        capture_output=True,
        text=True,
    )
    assert "Would install" not in result.stdout
    if claimed == "2.9.0":
        assert result.returncode == 1 and "No matching distribution" in result.stderr
    else:
        assert result.returncode == 0 and "already satisfied" in result.stdout


def test_lists(smi):
    assert smi("info -l").splitlines()[:4] == [
        "\tTotal Count                    : 2",
        "",
        "\tNPU ID                         : 0",
        "\tChip Count                     : 1",
    ]
    assert fields(smi("info -l", "Ascend910_9392", 8))["Total Count"] == "4"

    def mapping(*machine):
        return [re.split(r"\s{2,}", line.strip()) for line in smi("info -m", *machine).splitlines()]

    assert mapping()[0] == ["NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"]
    assert mapping()[3:] == [["1", "0", "1", "Ascend 910B3"], ["1", "1", "-", "Mcu"]]
    assert [row[:3] for row in mapping("Ascend910_9392", 4)[4:6]] == [list("102"), list("113")]

    header, *rows = smi("info -t topo").splitlines()
    assert header[0].isspace() and header.split() == ["NPU0", "NPU1", "CPU", "Affinity"]
    assert rows[1].split()[:3] == ["NPU1", "HCCS", "X"]
    ranges = [map(int, text.split("-")) for text in rows[1].split()[-1].split(",")]
    assert {cpu for low, high in ranges for cpu in range(low, high + 1)} == os.sched_getaffinity(0)
    assert fields(smi("info -i 1 -t health"))["Health"] == "OK"


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend310P3", "Ascend910_9392", "Ascend950PR_95"])
def test_the_board_names_the_chip(smi, chip):
    board = fields(smi("info -t board -i 0", chip))
    assert re.fullmatch(r"0000:[0-9A-F]{2}:00\.0", board["PCIe Bus Info"])
    assert ("Chip Name" in board) == ("950" in chip)
    board = fields(smi("info -c 0 -t board -i 0", chip))
    if "_" in chip:
        assert f"{board['Chip Name']}_{board['NPU Name']}" == chip and "Chip Type" not in board
    else:
        assert board["Chip Type"] + board["Chip Name"] == chip and "NPU Name" not in board


def test_npu_smi_refuses_what_is_not_there(smi):
    assert "0 to 1, got 2" in smi("info -t health -i 2", status=1)
    assert "-t board needs a card" in smi("info -t board", status=1)
    assert "0 to 0, got 1" in smi("info -t board -i 0 -c 1", status=1)
    assert "no device" in smi("info", devices=0, status=1)


def test_what_vllm_ascends_worker_imports():
    _register_atb_extensions()
    assert torch.ops.atb._npu_paged_attention
    with pytest.raises(NotImplementedError, match=r"acl\.rt\.memcpy"):
        acl.memcpy(0, 4, 0, 4, 1)


def test_npu_smi_works_through_a_link_and_into_a_closed_pipe(awkward):
    line = 'ln -s "$(command -v npu-smi)" smi && ./smi -v && ./smi info | true'
    result = subprocess.run(
        [*SOFTNPU, "run", "sh", "-c", line], cwd=awkward, capture_output=True, text=True
    )
    assert (result.stdout[:16], result.stderr) == ("npu-smi version:", "")
