"""What `pytest --npu-check` does."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from softnpu.checker import config, journal, recording
from softnpu.checker.catalogue import CheckError
from softnpu.checker.journal_folders import journal_folder
from softnpu.checker.render import text
from softnpu.checker.report import Report


class CheckedSession:
    """The checker stays on throughout, since fixtures outlive tests. Each phase has a report."""

    def __init__(self, options: pytest.Config) -> None:
        self._settings = config.find(options.rootpath).overridden(
            options.getoption("npu_chip"), options.getoption("npu_strict")
        )
        self._session = contextlib.ExitStack()
        options.add_cleanup(self._session.close)
        self._outside_tests = self._session.enter_context(journal_folder())
        self._session.enter_context(recording.recording(self._outside_tests))
        self._records = journal.Records()
        self._phase = Report(self._settings)
        self._whole = Report(self._settings)

    def _check_phase(self) -> Generator[None, Any, Any]:
        with journal_folder() as folder:
            try:
                with recording.recording(folder):
                    return (yield)
            finally:
                self._phase = Report(self._settings)
                records = journal.read(folder)
                self._records.add(records)
                self._phase.fill(records)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        return (yield from self._check_phase())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        return (yield from self._check_phase())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        return (yield from self._check_phase())

    # The innermost wrapper, so that an xfail mark sees the failure.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        found = text.describe(self._phase.failures)
        had_passed = call.excinfo is None
        if found and had_passed:
            call.excinfo = pytest.CallInfo.from_call(
                lambda: pytest.fail(found, pytrace=False), call.when
            ).excinfo
        outcome = yield
        if found and not had_passed:
            outcome.sections.append(("softnpu check", found))
        return outcome

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            records = journal.read(self._outside_tests)
        except CheckError as error:
            pytest.exit(f"--npu-check: {error}", pytest.ExitCode.USAGE_ERROR)
        outside = Report(self._settings)
        outside.fill(records)
        if not outside.passed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._records.add(records)
        self._whole.fill(self._records)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # Under xdist the tests ran elsewhere, and only their failures come here.
        if self._whole.findings or self._whole.peak_memory:
            terminalreporter.section("softnpu check")
            terminalreporter.write_line(str(self._whole))
