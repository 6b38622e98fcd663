"""How the build finds PyTorch. Whole installations are tried by `make test-matrix`."""

import os
import re
import runpy
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def environment(prefix, torch=None):
    """A virtual environment that holds PyTorch's metadata alone. Returns its site-packages."""
    venv.create(prefix, symlinks=True)
    (site,) = prefix.glob("lib/python*/site-packages")
    if torch:
        (site / f"torch-{torch}.dist-info").mkdir()
        (site / f"torch-{torch}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {torch}\n")
    return site


def find_torch(prefix, **variables):
    return subprocess.run(
        [prefix / "bin/python", ROOT / "cmake/find_torch.py"],
        env={"PATH": str(prefix / "bin"), "PWD": "/", **variables},
        capture_output=True,
        text=True,
    )


def test_pips_isolation_is_seen_through(tmp_path):
    site = environment(tmp_path / "target", torch="2.10.0+cpu")
    # pip hides the environment in this way.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(site)!r})")
    found = find_torch(tmp_path / "target", PYTHONPATH=str(tmp_path))
    assert found.stdout.splitlines() == [str(site / "torch"), "2.10.0+cpu"]


def test_under_uv_the_active_environment_comes_before_the_projects(tmp_path):
    build = tmp_path / "build"
    environment(build)
    active = environment(tmp_path / "an active one", torch="2.13.0")
    projects = environment(tmp_path / "project/.venv", torch="2.11.0")
    folder = str(tmp_path / "project/src")
    path = os.pathsep.join([str(build / "bin"), str(tmp_path / "an active one/bin")])
    assert find_torch(build, PWD=folder, PATH=path).stdout.startswith(str(active))
    assert find_torch(build, PWD=folder).stdout.startswith(str(projects))


@pytest.mark.parametrize(
    ("torch", "message"), [(None, "install it first"), ("2.9.1", "needs PyTorch 2.10 or later")]
)
def test_a_missing_or_old_pytorch_is_named(tmp_path, torch, message):
    environment(tmp_path, torch)
    refused = find_torch(tmp_path)
    assert refused.returncode == 1 and message in refused.stderr


def test_the_matrix_covers_every_wheel_and_names_real_files():
    matrix = runpy.run_path(str(ROOT / "scripts/matrix.py"))
    settings = dict(re.findall(r"(?m)^(\w+) \?= (.*)$", (ROOT / "Makefile").read_text()))
    tested = {settings["TORCH_VERSION"], *(cell.torch for cell in matrix["CELLS"])}
    assert tested == set(settings["RELEASES"].split())
    assert all((ROOT / f"tests/{part}.py").exists() for part in matrix["SMOKE"])
