"""Brings tests/data/public-surface.txt up to date. It drops no line unless told to."""

import argparse
import os
import sys
from pathlib import Path

PINNED = Path(__file__).parents[1] / "data" / "public-surface.txt"
HEADING = """\
# What users may depend on. A line may be added; none may be lost.
# `make surface` writes this file. Upstream's API is held by scripts/public_api.tsv.
"""


def gather() -> set[str]:
    """With every setting at its default, and before anything has imported torch."""
    from surface import settings

    variables = settings.variables()
    for name in (*variables, "RANK"):
        os.environ.pop(name, None)

    from surface import commands, files

    named = (f"setting {name}" for name in variables)
    return {*named, *settings.values(), *commands.facts(), *files.facts()}


def listed(title: str, facts: list[str]) -> None:
    if facts:
        print(title, *facts, sep="\n  ")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m surface", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing, and fail if it differs")
    mode.add_argument("--drop", action="store_true", help="write even though lines are lost")
    asked = parser.parse_args()

    facts = gather()
    lines = PINNED.read_text(encoding="utf-8").splitlines()
    pinned = {line for line in lines if not line.startswith("#")}
    broken, added = sorted(pinned - facts), sorted(facts - pinned)
    listed("Gone or changed, which breaks its users:", broken)
    listed("New, which `make surface` pins:" if asked.check else "New:", added)
    if asked.check:
        return 1 if broken or added else 0
    if broken and not asked.drop:
        print(f"{PINNED.name} is left as it was. Restore them, or pass --drop.")
        return 1
    PINNED.write_text(HEADING + "".join(f"{fact}\n" for fact in sorted(facts)), encoding="utf-8")
    return 0


sys.exit(main())
