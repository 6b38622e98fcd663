"""That `make sanitize` sees what it should. Elsewhere these are skipped."""

import os

import pytest

from support import SANITIZED, run_python

pytestmark = pytest.mark.skipif(not SANITIZED, reason="it needs `make sanitize`")

BORROW = """
    import ctypes, torch
    tensor = torch.ones(1001, device="npu")
    memory = (ctypes.c_float * 1002).from_address(tensor.data_ptr())
    alias = torch.frombuffer(memory, dtype=torch.float32)
    target = torch.empty(1001, device="npu")
    target.copy_(alias[:-1])
    print("no report yet", flush=True)
"""


@pytest.mark.parametrize(
    "misread", ["del tensor; target.copy_(alias[:-1])", "target.copy_(alias[1:])"]
)
def test_a_read_of_a_freed_block_or_past_a_live_one_is_reported(tmp_path, misread):
    options = f"{os.environ['ASAN_OPTIONS']}:log_path='{tmp_path}/report':symbolize=0"
    result = run_python(f"{BORROW}    {misread}", check=False, ASAN_OPTIONS=options)
    assert result.returncode != 0 and result.stdout == "no report yet\n"
    (report,) = tmp_path.iterdir()
    assert "use-after-poison" in report.read_text() and "READ of size" in report.read_text()
