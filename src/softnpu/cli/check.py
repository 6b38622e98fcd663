"""`softnpu check`: runs a program under the checker, and reports for it and its children."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from _softnpu_autoload import asking
from softnpu._base.files import replacing
from softnpu._device import load_for_checker
from softnpu.checker import baseline, catalogue, config, journal
from softnpu.checker.catalogue import CheckError
from softnpu.checker.journal_folders import environment_for, journal_folder
from softnpu.checker.render import exports, page, text
from softnpu.checker.report import Report
from softnpu.checker.results import chips_by_default

_FORMATS = {"json": exports.to_json, "sarif": exports.to_sarif, "html": page.to_html}
_MISUSE = 2  # as argparse has it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--chip", action="append", help="chips that decide the status: names, or 'all'")
    add("--strict", action="store_true", default=None, help="fail on warnings too")
    for name in _FORMATS:
        add(f"--{name}", type=Path, metavar="FILE", help=f"also write the report as {name.upper()}")
    add(
        "--config", dest="config_file", type=Path, metavar="FILE", help="in place of pyproject.toml"
    )
    add("--baseline", dest="known", type=Path, metavar="FILE", help="report only what it lacks")
    add("--write-baseline", type=Path, metavar="FILE", help="record this run's findings as known")
    add("--explain", metavar="RULE", help="explain a rule, and run nothing")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def _explain(name: str) -> None:
    rule = catalogue.rule_named(name)
    print(f"{rule.id}: {rule.text}\nIt holds on {text.chip_list(rule.chips)}.\n")
    print(catalogue.explanation(rule.id))


def _program(module: list[str] | None, script: list[str]) -> list[str]:
    """Python's arguments. argparse ends `module` at a "--", and gives the rest to `script`."""
    if module:
        return ["-m", *module, *script]
    script = script[1:] if script[:1] == ["--"] else script
    if not script:
        raise CheckError("name a script, or a module with -m")
    if not Path(script[0]).exists():
        raise CheckError(f"there is no script {script[0]}")
    return ["--", *script]


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _execute(arguments: Sequence[str], folder: Path) -> int:
    """The program's status, negative for a signal. Signals that would end us end it instead."""
    environment = {**os.environ, **environment_for(folder)}
    with subprocess.Popen([sys.executable, *arguments], env=environment) as program:

        def forward(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the program as well.
            if number != signal.SIGINT or not _is_in_foreground():
                program.send_signal(number)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        handlers = {number: signal.signal(number, forward) for number in numbers}
        try:
            load_for_checker()  # if that fails, the program would pass with no device
            return program.wait()
        except CheckError:
            program.terminate()
            raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CheckError(f"cannot write {path}")


def _write(path: Path, content: str) -> None:
    """A file is replaced whole or not at all."""
    data = content.encode(errors="backslashreplace")
    try:
        with replacing(path) as draft:
            draft.write_bytes(data)
    except OSError as error:
        raise CheckError(f"cannot write {path}: {error.strerror}") from None


def _settings(program: list[str], file: Path | None, with_baseline: bool) -> config.Config:
    if file is not None:
        return config.read(file, with_baseline)
    starts = [Path(program[1]).parent] if program[0] != "-m" else []
    return config.find(*starts, Path.cwd(), with_baseline=with_baseline)


def _check(
    *,
    module: list[str] | None,
    script: list[str],
    chip: list[str] | None,
    strict: bool | None,
    config_file: Path | None,
    known: Path | None,
    write_baseline: Path | None,
    **outputs: Path | None,
) -> int:
    program = _program(module, script)
    settings = _settings(program, config_file, with_baseline=not (known or write_baseline))
    settings = settings.overridden(chip, strict)
    if known and not write_baseline:
        settings = replace(settings, known=baseline.read(known))
    chips_by_default()  # a mistake in SOFTNPU_CHIP is named before the program runs
    if asking.disabled():
        load_for_checker()  # and so is this one
    for path in filter(None, [*outputs.values(), write_baseline]):
        _check_writable(path)

    report = Report(settings)
    with journal_folder() as folder:
        status = _execute(program, folder)
        report.fill(journal.read(folder))
    if status < 0:
        report.notes.append(
            f"the program was ended by signal {-status}; these are its findings so far"
        )
    elif status > 0:
        report.notes.append(f"the program exited with status {status}")
    print(f"\n{report}", file=sys.stderr)
    for name, output in outputs.items():
        if output is not None:
            _write(output, _FORMATS[name](report))

    own_status = status if status >= 0 else 128 - status
    if write_baseline is None:
        return own_status if report.passed else 1
    if status != 0:  # what it did not reach would drop out of the baseline
        print(f"{write_baseline} is left as it was: the program failed", file=sys.stderr)
    else:
        _write(write_baseline, baseline.to_json(report.findings, write_baseline))
        print(f"Wrote {write_baseline}.", file=sys.stderr)
    return own_status


def run(explain: str | None, **options: object) -> int:
    os.environ.pop("SOFTNPU_CHECK", None)  # it is the program that is checked, not this process
    try:
        if explain is not None:
            _explain(explain)
            return 0
        return _check(**options)  # type: ignore[arg-type]
    except CheckError as error:
        print(f"softnpu check: {error}", file=sys.stderr)
        return _MISUSE
