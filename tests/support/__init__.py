"""What several test files share."""

import ctypes
import os
import subprocess
import sys
import textwrap
from importlib.metadata import version

import pytest
from packaging.version import Version

TORCH = Version(version("torch")).release


def since_torch(release, feature):
    """Skips a test under a PyTorch that is too old to have the feature."""
    is_older = Version(release).release > TORCH
    return pytest.mark.skipif(is_older, reason=f"{feature} came with PyTorch {release}")


SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
measures_memory = pytest.mark.skipif(
    SANITIZED, reason="AddressSanitizer's shadow and quarantine count as the process's memory"
)


# This process has asked for the device, which its children inherit.
UNASKED = {"SOFTNPU_ENABLE": None, "SOFTNPU_PROCESS_DIR": None}


def environment_with(**variables):
    """None unsets a variable."""
    return {name: value for name, value in {**os.environ, **variables}.items() if value is not None}


def run_python(code, *, check=True, timeout=300, **environment):
    """Runs code in a new interpreter, for whatever is fixed once per process."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment_with(**environment),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
