"""A few seeds of `make fuzz`, and every case that once failed."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_bad_input_gives_a_result_or_an_exception():
    # The fuzzer must see a sanitizer's report itself, to name the case.
    options = {
        name: f"{os.environ.get(name, '')}:log_path=stderr"
        for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS")
    }
    result = subprocess.run(
        [sys.executable, "-m", "fuzzing", "--rounds", "15"],
        cwd=Path(__file__).parents[1],
        env=os.environ | options,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    reached, built = map(int, re.search(r"(\d+) of (\d+) built operators", result.stdout).groups())
    assert reached > 0.8 * built, "too many calls are refused: see tests/fuzzing/record.py"
