"""The report for a terminal, and the phrases that the other formats share with it."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from softnpu.checker import catalogue
from softnpu.checker.findings import End, Finding
from softnpu.checker.results import Results, Verdict

_WIDTH = 100


def shown_path(file: str) -> str:
    """Relative, if the file is below the current folder."""
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else file


def location(end: End) -> str:
    return f"{shown_path(end.file)}:{end.line}" if end.file else "an unknown line"


def size(nbytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def chip_list(chips: Sequence[str]) -> str:
    return "every chip" if len(chips) == len(catalogue.capacities()) else ", ".join(chips)


def activity(end: End) -> str:
    """Such as "mul writes, on npu:0 stream 1"."""
    if end.stream != "host":
        return f"{end.operator} {end.action}, on {end.stream}"
    return f"{end.operator} {end.action}, on the host" if end.operator else f"the host {end.action}"


def tally(finding: Finding) -> str:
    """How often it came, what it moved, and whose it is."""
    parts = [
        f"{finding.count} times" if finding.count > 1 else "",
        f"{size(finding.bytes)} moved" if finding.bytes else "",
        f"operators {', '.join(finding.operators)}" if len(finding.operators) > 1 else "",
        f"inside the package {finding.package}" if finding.package else "",
    ]
    return "; ".join(filter(None, parts))


def outcome(verdict: Verdict) -> str:
    parts = [
        counted(verdict.errors, "error") if verdict.errors else "",
        counted(verdict.warnings, "warning") if verdict.warnings else "",
        "" if verdict.fits else "too little memory",
    ]
    return ", ".join(filter(None, parts))


def _printable(line: str) -> str:
    """The user's text must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _wrapped(head: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _lines_of(finding: Finding) -> Iterator[str]:
    yield f"{finding.level}[{finding.rule}]: {finding.message}"
    digits = max(len(str(end.line)) for end in finding.ends)
    margin = " " * digits
    others = [end for position, end in enumerate(finding.ends) if position != finding.blamed]
    for position, end in enumerate([finding.at, *others]):
        if not end.file and position:
            continue
        yield f"{margin}{':::' if position else '-->'} {location(end)}" + (
            f": {activity(end)}" if end.action else ""
        )
        if end.source:
            yield f"{end.line:{digits}} | {end.source}"
        if end.package_location and end.package_location != location(end):
            yield f"{margin} | by way of {end.package_location}"
    if counts := tally(finding):
        yield from _wrapped(f"{margin} = ", counts)
    yield from _wrapped(f"{margin} = fix: ", finding.fix)


def describe(findings: Sequence[Finding]) -> str:
    return "\n\n".join("\n".join(map(_printable, _lines_of(found))) for found in findings)


def _other_chips(findings: Sequence[Finding]) -> Iterator[str]:
    alike: dict[tuple[str, str, tuple[str, ...]], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.level, finding.rule, finding.chips), []).append(finding)
    if alike:
        yield "On other chips only (--chip chooses them):"
    for (level, rule, chips), group in alike.items():
        yield f"  {level}[{rule}]: {group[0].message}"
        yield from _wrapped("    at ", ", ".join(dict.fromkeys(location(f.at) for f in group)))
        yield from _wrapped("    on ", chip_list(chips))


def _summary(report: Results) -> Iterator[str]:
    alike: dict[tuple[bool, str], list[str]] = {}
    for chip, verdict in report.verdicts.items():
        alike.setdefault((verdict.passes, outcome(verdict)), []).append(chip)
    for (passes, found), chips in alike.items():
        ending = f": {found}" if found else ""
        yield from _wrapped("passes on " if passes else "FAILS on  ", chip_list(chips) + ending)
    yield from (f"note: {note}" for note in report.notes)
    parts = [
        counted(len(report.errors), "error"),
        counted(len(report.warnings), "warning"),
        f"{len(report.advice)} advice",
        f"{report.silenced} silenced" if report.silenced else "",
    ]
    memory = f"Peak memory {size(report.peak_memory)}."
    if not report.peak_memory:
        memory = "No tensor was made on the device."
    counts = ", ".join(filter(None, parts))
    yield f"softnpu check, for {chip_list(report.chips)}: {counts}. {memory}"


def to_text(report: Results) -> str:
    others = [found for found in report.findings if not report.is_chosen(found)]
    parts = [
        describe([found for found in report.findings if report.is_chosen(found)]),
        "\n".join(map(_printable, _other_chips(others))),
        "\n".join(map(_printable, _summary(report))),
    ]
    return "\n\n".join(filter(None, parts))
