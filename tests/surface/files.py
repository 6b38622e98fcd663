"""The fields of what the checker and the profiler read and write, taken from a run of each."""

import contextlib
import csv
import io
import json
import re
import runpy
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import softnpu
from softnpu.checker import baseline, catalogue, config
from softnpu.checker.render import exports
from torch_npu import profiler

STORED = Path(__file__).parents[1] / "data" / "stored-0.1"


def _paths(value: object, path: str) -> Iterator[str]:
    """Where a JSON document has values. The names of chips are keys, but not fields."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _paths(each, f"{path}.{'CHIP' if key in catalogue.capacities() else key}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for each in value:
            yield from _paths(each, f"{path}[]")
    else:
        yield path


def _fields(name: str, text: str) -> Iterator[str]:
    return (f"field {name} {path.lstrip('.')}" for path in _paths(json.loads(text), ""))


def _checker(folder: Path) -> Iterator[str]:
    yield from (f"rule {rule.id} is {rule.level}" for rule in catalogue.rules().values())
    yield from (f"field pyproject.toml tool.softnpu.{key}" for key in config._KEYS)
    with softnpu.check() as report:
        runpy.run_path(str(STORED / "program.py"))
    yield from _fields("report.json", exports.to_json(report))
    sarif = _fields("report.sarif", exports.to_sarif(report))
    yield from (field for field in sarif if ".properties." in field)  # the rest is the standard's
    yield from _fields("baseline.json", baseline.to_json(report.findings, folder / "baseline.json"))
    finding = report.findings[0]
    verdict = report.verdicts[report.chips[0]]
    for each in (report, verdict, finding, finding.at):
        public = (name for name in dir(each) if not name.startswith("_"))
        yield from (f"field softnpu.check() {type(each).__name__}.{name}" for name in public)


def _profile(parent: Path) -> Path:
    options = profiler._ExperimentalConfig("Level1", mstx=True, export_type=["text", "db"])
    with profiler.profile(
        schedule=profiler.schedule(0, 1, 1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(parent), "worker"),
        record_shapes=True,
        profile_memory=True,
        with_stack=True,
        experimental_config=options,
    ) as profile:
        for _ in range(2):
            torch.npu.empty_cache()
            with torch.npu.mstx.annotate("range"):
                torch.ones(4, device="npu").sin()
            profile.step()
    [folder] = parent.glob("worker_*_ascend_pt")
    return folder


def _columns(path: Path) -> Iterator[str]:
    if path.suffix == ".csv":
        columns = next(csv.reader(path.read_text(encoding="utf-8").splitlines()))
        yield from (f"column {path.name} {column}" for column in columns)
    elif path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            tables = database.execute("SELECT name FROM sqlite_master").fetchall()
        yield from (f"table {path.name} {name}" for (name,) in tables)
    elif path.suffix == ".json":
        yield from _fields(path.name, path.read_text(encoding="ascii"))


def _profiler(parent: Path) -> Iterator[str]:
    with contextlib.redirect_stdout(io.StringIO()):
        folder = _profile(parent)
        profiler.dynamic_profile.init(str(parent))
    yield from _columns(parent / "profiler_config.json")
    for path in folder.rglob("*.*"):
        yield f"file {re.sub(r'[0-9]+', 'N', str(path.relative_to(parent)))}"
        yield from _columns(path)


def facts() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _checker(Path(folder))
        yield from _profiler(Path(folder))
