"""The rules and the chips, by name. The tables are native, so asking for them imports torch."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from _softnpu_autoload import asking

Level = Literal["error", "warning", "advice"]
LEVELS: tuple[Level, ...] = ("error", "warning", "advice")


class CheckError(ValueError):
    """A mistake in the checker's options, its configuration or a baseline."""


@dataclass(frozen=True)
class Rule:
    id: str
    level: Level
    hazard: bool
    text: str
    chips: tuple[str, ...]
    repeats: int
    of_setting: bool

    @property
    def explanation(self) -> str:
        """Its section of docs/rules.md."""
        return _sections().get(self.id, "")

    @property
    def fix(self) -> str:
        found = re.search(r"^Fix: (.+?)(\n\n|\Z)", self.explanation, re.MULTILINE | re.DOTALL)
        return " ".join(found[1].split()) if found else ""


def _tables() -> Any:
    if asking.disabled():
        raise CheckError("SOFTNPU_DISABLE has turned the device off, so nothing can be checked")
    try:
        import torch_npu  # noqa: F401  (it loads the native module with care)
    except (ImportError, RuntimeError, ValueError) as error:
        raise CheckError(str(error)) from None
    from softnpu import _native

    return _native


@functools.cache
def _sections() -> dict[str, str]:
    page = resources.files(__package__).joinpath("rules.md").read_text(encoding="utf-8")
    found = re.findall(r"^### (\S+)\n(.*?)(?=^##+ |\Z)", page, re.MULTILINE | re.DOTALL)
    return {name: body.strip() for name, body in found}


@functools.cache
def rules() -> dict[str, Rule]:
    return {
        name: Rule(name, level, hazard, text, tuple(chips), *options)
        for name, level, hazard, text, chips, *options in _tables().rules()
    }


@functools.cache
def capacities() -> dict[str, int]:
    """Each chip's memory, in bytes."""
    return _tables().chip_capacities()


def unknown(kind: str, name: str, valid: Collection[str]) -> CheckError:
    spelled = {each.lower(): each for each in valid}
    nearest = difflib.get_close_matches(name.lower(), spelled, n=1, cutoff=0)[0]
    return CheckError(f"unknown {kind} {name!r}; the nearest is {spelled[nearest]!r}")


def rule_named(name: str) -> Rule:
    if rule := rules().get(name.strip().lower()):
        return rule
    raise unknown("rule", name, rules())


def chips_named(names: Iterable[str]) -> tuple[str, ...]:
    """Names are spelled as for SOFTNPU_CHIP, may be joined by commas, and include "all"."""
    chosen = set()
    for name in (part.strip() for joined in names for part in joined.split(",")):
        wanted = "ascend950" if name.lower().startswith("ascend950") else name.lower()
        matches = [chip for chip in capacities() if wanted in (chip.lower(), "all")]
        if not matches:
            raise unknown("chip", name, capacities())
        chosen.update(matches)
    return tuple(chip for chip in capacities() if chip in chosen)
