"""Installs SoftNPU beside each PyTorch, Python and compiler of the matrix, and tests it there.

The environments are kept, outside the checkout. With ccache, a cell's ways of installing share one
compilation, and the cells of one compiler share the objects that know nothing of tensors.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "softnpu" / "matrix"
TOOLS = ["uv", "build", "auditwheel", "patchelf", "pytest", "safetensors"]
WAYS = ("sdist", "git", "uv", "wheel")
CLANG = os.environ.get("CLANG", "clang++")

# The test files that lean most on PyTorch's internals.
SMOKE = (
    "aten/test_amp",
    "aten/test_matmul",
    "checker/test_check_hazards",
    "distributed/test_collectives",
    "graph/test_compile",
    "graph/test_graphs",
    "launch/test_launch",
    "npu/nn/test_layers",
    "package/test_import",
    "package/test_other_packages",
    "package/test_surface",
    "profiler/test_profiler",
    "runtime/test_devices",
    "runtime/test_memory",
    "runtime/test_streams",
    "tensor/test_saving",
    "tensor/test_tensors",
)
# Words in the names of their slowest tests, which start processes or compile whole models.
SLOW = (
    *("ConvNet", "-Fused", "inductor-", "reduce-overhead", "the_example", "without_", "[3-"),
    *("lifted", "other_rules", "dynamic_shapes", "random_programs", "import_orders", "a_bad_"),
    *("fixed_once", "second_task_queue", "real_torch_npu", "a_failure_breaks", "keeps_its_slot"),
)

OUR_FILES = """
import importlib.metadata, os
ours = importlib.metadata.distribution("torch-softnpu")
for file in ours.files:
    print(os.path.normpath(ours.locate_file(file if file.parts[0] == ".." else file.parts[0])))
"""


@dataclass(frozen=True)
class Cell:
    torch: str
    python: str
    compiler: str
    conda: bool = False  # conda-forge's CPU build, in place of PyPI's, which is for CUDA
    ways: tuple[str, ...] = ("wheel",)

    @property
    def name(self) -> str:
        return f"torch{self.torch}-py{self.python}"

    @property
    def prefix(self) -> Path:
        return HOME / self.name

    @property
    def interpreter(self) -> Path:
        return self.prefix / "bin" / "python"

    def wheel_in(self, dist: Path) -> Path | None:
        return next(dist.glob(f"*.{self.torch}-cp{self.python.replace('.', '')}-*.whl"), None)


# One for each release of `make wheels`. PyTorch 2.13 with Python 3.11 and gcc is `make test`.
CELLS = [
    Cell("2.10.0", "3.10", CLANG, conda=True),
    Cell("2.11.0", "3.12", CLANG),
    Cell("2.12.1", "3.11", CLANG, conda=True),
    Cell("2.14.1", "3.13", CLANG, conda=True),
    Cell("2.15.0", "3.12", CLANG),
    Cell("2.16.0", "3.13", "c++", ways=WAYS),
]


def run(*command: str | Path, cwd: Path = HOME, **variables: str) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, check=True, cwd=cwd, env={**os.environ, **variables})


def create(cell: Cell) -> None:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not cell.interpreter.exists() and cell.conda:
        packages = [f"python={cell.python}", f"pytorch={cell.torch}=cpu*", "pip"]
        run("micromamba", "create", "-qy", "-p", cell.prefix, "-c", "conda-forge", *packages)
    elif not cell.interpreter.exists():
        run(*uv, "venv", "--seed", "--python", cell.python, cell.prefix)
    run(*uv, "pip", "install", "--python", cell.interpreter, f"torch=={cell.torch}", *TOOLS)


def install(cell: Cell, way: str, dist: Path, building: dict[str, str]) -> None:
    pip = [cell.interpreter, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    tools = str(cell.interpreter.parent)
    (sdist,), wheel = dist.glob("*.tar.gz"), cell.wheel_in(dist)
    if way == "wheel":
        run(*pip, "--only-binary=:all:", wheel, PATH=tools)  # no compiler is in reach
    elif way == "sdist":
        run(*pip, sdist, **building)
    elif way == "git":
        run(*pip, f"git+{ROOT.as_uri()}", **building)
    else:
        active = {"VIRTUAL_ENV": str(cell.prefix), "PATH": f"{tools}:{os.environ['PATH']}"}
        run("uv", "pip", "install", "--quiet", "--no-cache", sdist, **building, **active)


def uninstall(cell: Cell) -> None:
    paths = subprocess.check_output([cell.interpreter, "-c", OUR_FILES], cwd=HOME, text=True)
    run(cell.interpreter, "-m", "pip", "uninstall", "--quiet", "--yes", "torch-softnpu")
    if left := {path for path in paths.splitlines() if Path(path).exists()}:
        raise RuntimeError(f"uninstalling left {sorted(left)}")


def torch_stamp(cell: Cell) -> list[tuple[Path, int]]:
    records = cell.prefix.glob(f"lib/python{cell.python}/site-packages/torch-*.dist-info")
    return [(record, record.stat().st_mtime_ns) for record in records]


def run_tests(cell: Cell, thorough: bool) -> None:
    files = [f"tests/{part}.py" for part in SMOKE]
    chosen = [] if thorough else ["-k", f"not ({' or '.join(SLOW)})"]
    run(cell.interpreter, "-m", "pytest", "-q", "--tb=short", *files, *chosen, cwd=ROOT)


def check(cell: Cell, dist: Path, optimized: bool, thorough: bool) -> None:
    if shutil.which(cell.compiler) is None:
        raise RuntimeError(f"{cell.compiler} is not installed")
    create(cell)
    before = torch_stamp(cell)
    building = {"CXX": cell.compiler, "SKBUILD_CMAKE_DEFINE": f"SOFTNPU_QUICK={not optimized}"}
    if cell.wheel_in(dist) is None:
        run(cell.interpreter, ROOT / "scripts" / "build_wheel.py", "--out", dist, **building)
    for way in cell.ways:
        install(cell, way, dist, building)
        try:
            run(cell.interpreter.with_name("softnpu"), "demo")
            if way == "wheel":
                run_tests(cell, thorough)
        finally:
            uninstall(cell)
    if torch_stamp(cell) != before:
        raise RuntimeError("PyTorch was replaced")


def main() -> int:
    cells = {cell.name: cell for cell in CELLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=f"of {', '.join(cells)}; by default all")
    parser.add_argument("--optimized", action="store_true", help="build as users do, more slowly")
    parser.add_argument("--thorough", action="store_true", help="run the slow tests too")
    parser.add_argument(
        "--wheels", type=Path, help="a folder of wheels to test; one that it lacks is built there"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cells) - set(cells):
        parser.error(f"no cell is named {', '.join(sorted(unknown))}: there are {', '.join(cells)}")

    HOME.mkdir(parents=True, exist_ok=True)
    failures = {}
    names = arguments.cells or list(cells)
    for name in names:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                dist = Path(arguments.wheels or scratch).resolve()
                check(cells[name], dist, arguments.optimized, arguments.thorough)
        except (subprocess.CalledProcessError, OSError, RuntimeError) as error:
            failures[name] = f"FAILED: {error}"
    for name in names:
        print(f"{name}: {failures.get(name, 'passed')}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
