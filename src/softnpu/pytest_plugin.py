"""`pytest --npu-check` fails the test that causes a finding. Without it, nothing is loaded."""

import os
import sys

import pytest

import _softnpu_autoload
from _softnpu_autoload import asking


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("softnpu")
    group.addoption(
        "--npu-check", action="store_true", help="fail each test that would go wrong on an NPU"
    )
    group.addoption(
        "--npu-chip", action="append", metavar="CHIP", help="chips that decide: names, or 'all'"
    )
    group.addoption("--npu-strict", action="store_true", default=None, help="fail on warnings too")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Each option asks for the device, before a conftest.py imports a library that probes."""
    given = early_config.known_args_namespace
    if (given.npu_check or given.npu_chip or given.npu_strict) and not asking.disabled():
        os.environ[asking.ENABLE] = "1"
        if "torch" in sys.modules:  # by another plugin
            _softnpu_autoload.autoload()


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("npu_check"):
        return
    from softnpu._device import load_for_checker
    from softnpu.checker.catalogue import CheckError

    try:
        load_for_checker()
        from softnpu.checker.pytest_session import CheckedSession

        config.pluginmanager.register(CheckedSession(config))
    except CheckError as error:
        raise pytest.UsageError(f"--npu-check: {error}") from None
