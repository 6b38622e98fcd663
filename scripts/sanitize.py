"""Runs the tests under the sanitizers, and fails if any process made a report.

It builds and installs under build/sanitize, and only borrows this interpreter's packages.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "sanitize"
VENV = BUILD / "venv"
REPORTS = BUILD / "reports"
PYTHON = VENV / "bin" / "python"
# Strict, since doctest passes if its filter matches no test.
FUZZED = (ROOT / "tests/cpp/test_fuzzed_settings.cpp").resolve(strict=True)
OPTIONS = {
    # A request that is too large must fail as it does in an ordinary build.
    "ASAN_OPTIONS": "allocator_may_return_null=1:handle_abort=1:handle_sigill=1"
    ":malloc_context_size=8:quarantine_size_mb=64",
    "UBSAN_OPTIONS": f"print_stacktrace=1:suppressions='{ROOT}/tests/sanitized/suppressions.txt'",
    "TSAN_OPTIONS": "second_deadlock_stack=1",
}
# Not a report: the caller is handed a null pointer, and raises.
REFUSED_ALLOCATION = b"WARNING: AddressSanitizer failed to allocate"


def build(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def passes(*command: str | Path, folder: Path = ROOT, **variables: str) -> bool:
    print(shlex.join(map(str, command)), flush=True)
    options = {name: f"{text}:log_path='{REPORTS}/report'" for name, text in OPTIONS.items()}
    path = os.pathsep.join([str(PYTHON.parent), os.environ["PATH"]])
    environment = os.environ | options | {"PATH": path} | variables
    return subprocess.run(command, cwd=folder, env=environment).returncode == 0


def cpp_tests(sanitizer: str) -> Path:
    folder = BUILD / sanitizer
    flags = ["-DSOFTNPU_MODULE=OFF", "-DSOFTNPU_TESTS=ON", f"-DSOFTNPU_SANITIZE={sanitizer}"]
    build("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *flags)
    build("cmake", "--build", folder)
    return folder / "softnpu_tests"


def install() -> None:
    """Makes an environment with the instrumented module, and an interpreter that can load it."""
    folder = BUILD / "module"
    venv.create(VENV, clear=True, symlinks=True)
    # A plain path, unlike site.addsitedir, leaves out the ordinary install's import hook.
    packages = Path(sysconfig.get_path("purelib", vars={"base": VENV}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    settings = [f"build-dir={folder}", "install.strip=false"]
    settings += ["cmake.define.SOFTNPU_SANITIZE=address", "cmake.define.SOFTNPU_QUICK=ON"]
    pip = ["-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "-I"]
    build(PYTHON, *pip, *(f"--config-settings={each}" for each in settings), "--editable", ROOT)
    for link in list(PYTHON.parent.glob("python*")):
        link.unlink()
        shutil.copy(folder / "sanitized_python", link)


def fuzzing_passes(arguments: list[str]) -> bool:
    """The fuzzer reads the reports itself, and prints each with its case."""
    options = OPTIONS | {"ASAN_OPTIONS": OPTIONS["ASAN_OPTIONS"] + ":max_allocation_size_mb=1024"}
    return passes(PYTHON, "-m", "fuzzing", *arguments, folder=ROOT / "tests", **options)


def reports() -> list[Path]:
    return [
        path
        for path in sorted(REPORTS.iterdir())
        if any(REFUSED_ALLOCATION not in line for line in path.read_bytes().splitlines())
    ]


def main() -> int:
    parts = {
        "cpp": lambda: passes(cpp_tests("address")),
        "threads": lambda: passes(cpp_tests("thread")),
        "python": lambda: passes(PYTHON, "-m", "pytest", "-q", *shlex.split(arguments.tests)),
        "settings": lambda: passes(
            cpp_tests("address"), f"-sf=*{FUZZED.name}", FUZZ_ROUNDS="200000"
        ),
        "fuzz": lambda: fuzzing_passes(shlex.split(arguments.fuzz)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--tests", default="", help="arguments for pytest")
    parser.add_argument("--fuzz", default="", help="arguments for the fuzzer")
    arguments = parser.parse_args()

    shutil.rmtree(REPORTS, ignore_errors=True)
    REPORTS.mkdir(parents=True)
    if {"python", "fuzz"} & set(arguments.parts):
        print("Building with the sanitizers. The first build takes some minutes.", flush=True)
        install()
    failed = [name for name in arguments.parts if not parts[name]()]
    found = reports()
    for path in found:
        print(f"\n{path}:", *path.read_text(errors="replace").splitlines()[:40], sep="\n")
    print(f"\n{len(found)} processes made a report. Failed parts: {', '.join(failed) or 'none'}.")
    return 1 if found or failed else 0


if __name__ == "__main__":
    sys.exit(main())
