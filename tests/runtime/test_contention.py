"""Threads that share a core stop spinning for each other."""

import os
from pathlib import Path

import pytest

from support import run_python

# Whoever polls is never asleep, so it is taken off the core; whoever sleeps gives it up.
ON_ONE_CORE = """
    import os, resource, time, torch
    torch.set_num_threads(2)
    x = torch.ones(1 << 17, device="npu")
    x.sin()
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        x.sin()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        x.sin()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""


@pytest.mark.parametrize(("spins", "sleeps"), [(None, True), ("infinite", False)])
def test_an_idle_thread_sleeps_unless_the_user_has_chosen(spins, sleeps):
    if "libgomp" not in Path("/proc/self/maps").read_text() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs libgomp, and two cores to lose one of")
    result = run_python(ON_ONE_CORE, GOMP_SPINCOUNT=spins, OMP_WAIT_POLICY=None)
    assert (int(result.stdout) >= 50) == sleeps
