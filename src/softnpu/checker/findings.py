"""A finding, and how the records of several processes fold into findings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from softnpu.checker import catalogue


@dataclass(frozen=True)
class End:
    """One thing that the program did, at the innermost line of the user's own code."""

    file: str  # empty if the line is not known
    line: int
    source: str
    action: str  # "reads", "writes", "frees"; empty where a finding has one end
    operator: str
    stream: str  # "npu:0 stream 3", or "host"
    package: str | None  # the installed package that did it on behalf of that line
    package_location: str | None


@dataclass(frozen=True)
class Finding:
    rule: str
    detail: str
    chips: tuple[str, ...]
    ends: tuple[End, ...]  # in the order of the program
    blamed: int  # the position of the end at which it is reported
    operators: tuple[str, ...]  # all that have met the rule at that line
    count: int
    bytes: int  # moved, for a cost

    @property
    def at(self) -> End:
        return self.ends[self.blamed]

    @property
    def file(self) -> str:
        return self.at.file

    @property
    def line(self) -> int:
        return self.at.line

    @property
    def package(self) -> str | None:
        """The installed package that it lies wholly inside."""
        packages = {end.package for end in self.ends if end.file}
        return packages.pop() if len(packages) == 1 else None

    @property
    def level(self) -> str:
        rule = catalogue.rules()[self.rule]
        # The user cannot mend a package's own hazard.
        own_hazard = rule.hazard and self.package is not None and len(self.ends) > 1
        return "warning" if own_hazard else rule.level

    @property
    def message(self) -> str:
        text = catalogue.rules()[self.rule].text
        return f"{text} ({self.detail})" if self.detail else text

    @property
    def fix(self) -> str:
        return catalogue.fix(self.rule)


def fold(records: Iterable[Finding]) -> list[Finding]:
    """One finding for each rule and set of lines, the gravest first."""
    rules = catalogue.rules()
    folded: dict[object, Finding] = {}
    for record in records:
        lines = tuple((end.file, end.line, end.package) for end in record.ends)
        of_setting = rules[record.rule].of_setting
        key = record.rule, record.chips, record.detail if of_setting else lines
        if first := folded.get(key):
            record = replace(
                first,
                operators=tuple(dict.fromkeys(first.operators + record.operators)),
                count=first.count + record.count,
                bytes=first.bytes + record.bytes,
            )
        folded[key] = record
    return sorted(
        (found for found in folded.values() if found.count >= rules[found.rule].repeats),
        key=lambda found: (catalogue.LEVELS.index(found.level), found.file, found.line, found.rule),
    )
