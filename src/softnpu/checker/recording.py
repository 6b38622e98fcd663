"""Turns the checker on and off in this process, and in those that it starts.

The device must have loaded before this module is imported.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from softnpu import _native
from softnpu.checker import catalogue, config, journal
from softnpu.checker._compat import host_reads
from softnpu.checker.journal_folders import FOLDER_VARIABLE, environment_for, journal_folder
from softnpu.checker.report import Report

# Findings go to the last.
_folders: list[Path] = []


def _open_journal() -> None:
    if _folders and not sys.is_finalizing():
        _native.record_findings_in(journal.Journal(_folders[-1]))


@functools.cache
def _prepare() -> None:
    host_reads.install()
    os.register_at_fork(after_in_child=_open_journal)


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[None]:
    """The checker is on, and its findings go to `folder` and to no recording around this one."""
    _prepare()
    _native.end_section()
    _folders.append(folder)
    _open_journal()
    if len(_folders) == 1:
        _native.start_checker(journal.number_file)
    try:
        with _environment(environment_for(folder)):
            yield
    finally:
        _native.end_section()
        _folders.remove(folder)
        _open_journal()
        if not _folders:
            _native.stop_checker()


@contextlib.contextmanager
def checking(settings: config.Config) -> Iterator[Report]:
    """The report is filled in when the block ends, however it does."""
    report = Report(settings)
    with journal_folder() as folder:
        try:
            with recording(folder):
                yield report
        finally:
            if not sys.is_finalizing():  # the block was never left, and imports no longer work
                report.fill(journal.read(folder))


def check_until_exit() -> None:
    """For SOFTNPU_CHECK=1. The first process of a tree reports for them all."""
    until_exit = contextlib.ExitStack()
    if inherited := os.environ.get(FOLDER_VARIABLE):
        until_exit.enter_context(recording(Path(inherited)))
    else:
        folder = until_exit.enter_context(journal_folder())
        until_exit.callback(_print_report, folder, os.getpid(), Path.cwd())
        until_exit.enter_context(recording(folder))
    atexit.register(until_exit.close)


def _print_report(folder: Path, owner: int, started_in: Path) -> None:
    if os.getpid() != owner:
        return
    try:
        report = Report(config.find(started_in))
    except catalogue.CheckError as error:
        print(f"softnpu: {error}; nothing is silenced", file=sys.stderr)
        report = Report(config.Config())
    try:
        report.fill(journal.read(folder))
    except catalogue.CheckError as error:
        print(f"softnpu: {error}", file=sys.stderr)
    else:
        print(report, file=sys.stderr)
