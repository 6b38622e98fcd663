"""A seeded part of the operator samples. `make test-operators` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_two_samples_of_every_entry_agree_with_the_cpu():
    result = subprocess.run(
        [sys.executable, "-m", "conformance", "--samples", "2"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
