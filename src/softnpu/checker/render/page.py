"""The report as one HTML page. It is built as a tree, so no text of the user's becomes markup."""

from collections.abc import Iterator
from importlib import resources
from string import Template
from xml.etree.ElementTree import Element, tostring

from softnpu.checker import catalogue
from softnpu.checker.findings import End, Finding
from softnpu.checker.render import text
from softnpu.checker.results import Results, Verdict


def _tag(name: str, kind: str, *content: Element | str, **attributes: str) -> Element:
    """It holds either text or elements."""
    named = {key.replace("_", "-"): value for key, value in attributes.items()}
    element = Element(name, {"class": kind, **named} if kind else named)
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend([part for part in content if isinstance(part, Element)])
    return element


def _chip(chip: str, verdict: Verdict, chosen: bool) -> Element:
    kind = "error" if not verdict.passes else "warning" if text.outcome(verdict) else "passes"
    word = "passes" if verdict.passes else "fails"
    return _tag(
        "button",
        f"chip {kind}",
        _tag("b", "", chip + (" (chosen)" if chosen else "")),
        _tag("span", "", ": ".join(filter(None, (word, text.outcome(verdict))))),
        _tag("small", "", text.size(catalogue.capacities()[chip])),
        data_chip=chip,
        aria_pressed="false",
    )


def _place(end: End) -> Iterator[Element]:
    yield _tag("div", "location", text.location(end))
    if end.source:
        yield _tag("code", "", end.source)
    if end.package_location:
        yield _tag("small", "", f"by way of {end.package_location}")


def _timeline(finding: Finding) -> Element:
    """A row for each stream, and the ends from left to right in the order of the program."""
    rows = []
    for lane in dict.fromkeys(end.stream for end in finding.ends):
        cells = []
        for position, end in enumerate(finding.ends):
            what = _tag("b", "", f"{position + 1}. {end.operator} {end.action}")
            kind = "event blamed" if position == finding.blamed else "event"
            events = [_tag("div", kind, what, *_place(end))] if end.stream == lane else []
            cells.append(_tag("td", "", *events))
        rows.append(_tag("tr", "", _tag("th", "", lane, scope="row"), *cells))
    caption = "In the order of the program."
    if len(rows) > 1 and finding.rule != "unwritten-read":
        caption += " No wait ties the first to the last, so a card may swap or overlap them."
    return _tag("table", "timeline", _tag("caption", "", caption), *rows)


def _fix(finding: Finding) -> Element:
    parts = enumerate(f"Fix: {finding.fix}".split("`"))
    return _tag("p", "", *(_tag("code" if at % 2 else "span", "", part) for at, part in parts))


def _finding(finding: Finding, chosen: bool) -> Element:
    facts = [text.tally(finding), f"on {text.chip_list(finding.chips)}"]
    return _tag(
        "article",
        finding.level,
        _tag(
            "h3",
            "",
            _tag("span", "level", finding.level + ("" if chosen else ", on other chips")),
            _tag("span", "rule", finding.rule),
        ),
        _tag("p", "", finding.message),
        _timeline(finding) if len(finding.ends) > 1 else _tag("div", "", *_place(finding.at)),
        _tag("p", "facts", "; ".join(filter(None, facts))),
        _fix(finding),
        data_chips=" ".join(finding.chips),
    )


def to_html(report: Results) -> str:
    word = "Passes" if report.passed else "Fails"
    facts = [
        text.counted(len(report.errors), "error"),
        text.counted(len(report.warnings), "warning"),
        f"{len(report.advice)} advice",
        f"{report.silenced} silenced",
        f"peak memory {text.size(report.peak_memory)}",
    ]
    chips = [
        _chip(chip, verdict, chip in report.chips) for chip, verdict in report.verdicts.items()
    ]
    findings = sorted(report.findings, key=lambda finding: not report.is_chosen(finding))
    main = _tag(
        "main",
        "",
        _tag("h1", "", f"{word} on {text.chip_list(report.chips)}"),
        _tag("p", "facts", ", ".join(facts)),
        *(_tag("p", "", f"Note: {note}") for note in report.notes),
        _tag("h2", "", "Verdict per chip"),
        _tag("p", "facts", "Press a chip to see only its findings."),
        _tag("div", "chips", *chips),
        _tag("h2", "", "Findings"),
        _tag("p", "facts", id="shown", role="status"),
        *(_finding(finding, report.is_chosen(finding)) for finding in findings),
    )
    frame = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(frame).substitute(main=tostring(main, encoding="unicode", method="html"))
