"""What the tests of other people's projects share."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import softnpu
from softnpu.checker import catalogue

PROGRAMS = Path(__file__).parents[1] / "programs"

# The projects report to no one, fetch nothing, and meet on the loopback interface.
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}


@contextlib.contextmanager
def checked(known=()):
    """The block, or a process that it starts, must use the device, and get no error.

    A hazard inside a package is only a warning, so those must be exactly the `known` ones, each a
    rule's id and the package's name.
    """
    torch.npu.synchronize()
    with softnpu.check() as report:
        yield
    print(report)
    rules = catalogue.rules()
    hazards = {(found.rule, found.package) for found in report.findings if rules[found.rule].hazard}
    assert report.peak_memory and report.passed and hazards == set(known), report


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    """Python's arguments that start a script on this many ranks."""
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]


def run(*arguments, python=sys.executable, host_tools=False, **environment):
    """Runs Python, with `host_tools` under `softnpu run`. Returns what it printed."""
    launcher = [python, "-m", "softnpu", "run"] if host_tools else []
    result = subprocess.run(
        [str(word) for word in (*launcher, python, *arguments)],
        env={**os.environ, **QUIET, **{name: str(value) for name, value in environment.items()}},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-12000:]
    return result.stdout


def relative_error(actual, expected):
    """Of a tensor, a list of numbers, or all the tensors of a state dict as one."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (
            torch.cat([state[name].flatten() for name in expected]) for state in (actual, expected)
        )
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
