"""The *_ascend_pt folder of a recording. Each of its files is written whole or not at all."""

import contextlib
import csv
import datetime
import json
import os
import shutil
import socket
from pathlib import Path
from typing import Any

import torch

from softnpu._base import CANN_VERSION
from softnpu._base.files import replacing, write_json
from torch_npu import version
from torch_npu._compat.c10d import groups_and_ranks
from torch_npu.profiler._recording import NOTE, Recording
from torch_npu.profiler._tables import TABLES, Row
from torch_npu.profiler._trace import write_trace
from torch_npu.profiler.experimental_config import ExportType

_RAW_DATA = Path("FRAMEWORK", "softnpu_recording.json")


def rank_of_process() -> int | None:
    if (given := os.environ.get("RANK", "").strip()).isdecimal():
        return int(given)
    grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if grouped else None


def _suffix(rank: int | None) -> str:
    return "" if rank is None else f"_{rank}"


def _parallel_groups() -> dict[str, Any]:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return {}
    return {
        group.group_name: {
            "group_name": group.group_desc,
            "group_rank": group.rank(),
            "global_ranks": ranks,
        }
        for group, ranks in groups_and_ranks()
    }


def _new_folder(parent: Path, worker: str, recording: Recording) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    moment = datetime.datetime.fromtimestamp((recording.start + recording.to_epoch) / 1e9)
    while True:
        stamp = f"{moment:%Y%m%d%H%M%S%f}"[:-3]
        folder = parent / f"{worker}_{recording.process}_{stamp}_ascend_pt"
        try:
            folder.mkdir()
        except FileExistsError:
            moment += datetime.timedelta(milliseconds=1)
        else:
            return folder


def save(recording: Recording, parent: Path, worker: str | None) -> Path:
    """Makes the folder, with the raw data and the two files that describe it."""
    rank = recording.raw["rank"] = rank_of_process()
    info = {
        "config": recording.raw["config"],
        "start_info": {"collectionTimeBegin": recording.start + recording.to_epoch},
        "end_info": {"collectionTimeEnd": recording.end + recording.to_epoch},
        "torch_npu_version": version.__version__,
        "cann_version": CANN_VERSION,
        "softnpu": NOTE,
    } | ({} if rank is None else {"rank_id": rank})
    metadata = dict(recording.raw["metadata"])
    if groups := _parallel_groups():
        metadata.setdefault("parallel_group_info", groups)

    folder = _new_folder(parent, worker or socket.gethostname(), recording)
    try:
        (folder / _RAW_DATA).parent.mkdir()
        write_json(folder / _RAW_DATA, recording.raw, indent=None)
        write_json(folder / f"profiler_info{_suffix(rank)}.json", info)
        write_json(folder / "profiler_metadata.json", metadata)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def find(path: Path) -> list[Path]:
    return sorted(raw.parents[1] for raw in path.glob(f"**/{_RAW_DATA}"))


def load(folder: Path) -> Recording:
    return Recording(json.loads((folder / _RAW_DATA).read_text(encoding="ascii")))


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell


def _write_csv(path: Path, rows: list[Row]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(_as_text, row.values()) for row in rows)


def _write_database(path: Path, tables: dict[str, list[Row]]) -> None:
    import sqlite3  # Python can be built without it

    with replacing(path) as draft, contextlib.closing(sqlite3.connect(draft)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        for name, rows in tables.items():
            columns = ", ".join(f'"{column}"' for column in rows[0])
            database.execute(f"CREATE TABLE {name} ({columns})")
            insert = f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})"
            database.executemany(insert, (tuple(row.values()) for row in rows))
        database.commit()


def write_output(folder: Path, recording: Recording, export_types: list[str] | None) -> Path:
    output = folder / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(exist_ok=True)
    with replacing(output / "README.txt") as draft:
        draft.write_text(NOTE + "\n", encoding="ascii")
    write_trace(recording, output / "trace_view.json")

    tables = {name: rows for name, table in TABLES.items() if (rows := list(table(recording)))}
    export_types = export_types or recording.options["export_type"]
    if ExportType.Text in export_types:
        for name, rows in tables.items():
            _write_csv(output / f"{name}.csv", rows)
    if ExportType.Db in export_types:
        name = f"ascend_pytorch_profiler{_suffix(recording.raw['rank'])}.db"
        _write_database(output / name, {**tables, "softnpu": [{"note": NOTE}]})
    return output
