"""Runs clang-tidy on the units that hold the given C++ files, or on all that have changed."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "softnpu" / "tidy"
OWN_INCLUDE = re.compile(r'^\s*#\s*include "([^"]+)"', re.MULTILINE)


def clang_flags(command: str) -> list[str]:
    """The flags that bear on parsing: clang can use neither gcc's precompiled header nor omp.h."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I", "-m", "-std="))]
    return flags + [
        f"-isystem{words[at + 1]}" for at, word in enumerate(words) if word == "-isystem"
    ]


def is_unity(path: Path) -> bool:
    """CMake writes these, to include each file of a folder by its full path."""
    return path.parent.name == "Unity"


def with_includes(path: Path, found: set[Path]) -> set[Path]:
    if path not in found and path.exists():
        found.add(path)
        for name in OWN_INCLUDE.findall(path.read_text()):
            with_includes(ROOT / "csrc" / name, found)
            with_includes(path.parent / name, found)
    return found


def check(source: Path, flags: list[str], tools: str) -> bool:
    # Include folders are left out of the key, so that it holds in any checkout.
    key = hashlib.sha256(repr([tools, *(flag for flag in flags if "/" not in flag)]).encode())
    for path in sorted(with_includes(source, {ROOT / ".clang-tidy"})):
        if not is_unity(path):
            key.update(path.read_bytes())
    passed = CACHE / key.hexdigest()
    if not passed.exists():
        result = subprocess.run(
            [Path(sys.executable).with_name("clang-tidy"), "--quiet", source, "--", *flags],
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    arguments = parser.parse_args()
    wanted = {path.resolve() for path in arguments.files}

    # Of a file built once per instruction set, the last and widest build is checked.
    jobs = {
        frozenset(with_includes(source, set()) - {source} if is_unity(source) else {source}): (
            source,
            clang_flags(entry["command"]),
        )
        for database in sorted(arguments.build.glob("**/compile_commands.json"))
        for entry in json.loads(database.read_text())
        if (source := Path(entry["file"])).exists()
        and (source.suffix == ".cpp" or is_unity(source))
        if not wanted or wanted & with_includes(source, set())
    }
    if not jobs:
        sys.exit(f"no compile commands for these files under {arguments.build}: build first")
    tools = version("clang-tidy") + version("torch")
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda job: check(*job, tools), jobs.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
