"""Folded stacks and memory timelines, in the formats of PyTorch's profiler."""

import gzip
import json
from collections import Counter
from pathlib import Path

import torch

from softnpu._base.files import replacing
from torch_npu.profiler._recording import NOTE, MemoryChange, Recording

# PyTorch's timeline has a column of zeros, and then one for each kind of tensor. The last kind is
# "unknown", which all are here. Its raw form numbers the actions from 1.
_UNKNOWN_KIND = 7
_CREATE, _DESTROY = 2, 4

_PAGE = """\
<!doctype html>
<meta charset="ascii">
<title>Memory of npu:{device}</title>
<h1>Memory of npu:{device}</h1>
<p>Over {milliseconds:.1f} ms: at most {allocated:.2f} MiB allocated (dark),
and {reserved:.2f} MiB reserved (light).</p>
<svg viewBox="0 0 1000 300">
<path fill="#c6dbef" d="{reserved_area}"/>
<path fill="#2171b5" d="{allocated_area}"/>
</svg>
<p>{note}</p>
"""


def write_stacks(recording: Recording, path: Path, on_device: bool) -> None:
    times = recording.device_times(lambda _: True)[0] if on_device else recording.host_self_times()
    totals = Counter[tuple[str, ...]]()
    for scope, time in zip(recording.scopes, times, strict=True):
        if not scope.is_python:
            totals[(*recording.stacks[scope.caller], scope.name)] += time
    lines = [
        ";".join("_".join(name.replace(";", " ").split()) for name in stack) + f" {microseconds}\n"
        for stack, time in totals.items()
        if (microseconds := round(time / 1000))
    ]
    with replacing(path) as draft:
        draft.write_text("".join(lines), encoding="utf-8")


def _page(recording: Recording, changes: list[MemoryChange]) -> str:
    duration = max(recording.end - recording.start, 1)
    peak = max(max(change.reserved for change in changes), 1)

    def area(total: str) -> str:
        steps = (
            f"H{1000 * (change.time - recording.start) / duration:.2f}"
            f"V{300 - 300 * getattr(change, total) / peak:.2f}"
            for change in changes
        )
        return f"M0 300{''.join(steps)}H1000V300Z"

    return _PAGE.format(
        device=changes[0].device,
        milliseconds=duration / 1e6,
        allocated=max(change.allocated for change in changes) / 2**20,
        reserved=peak / 2**20,
        allocated_area=area("allocated"),
        reserved_area=area("reserved"),
        note=NOTE,
    )


def write_memory_timeline(recording: Recording, path: Path, device: str | None) -> None:
    named = torch.device(device or "npu:0")
    changes = [change for change in recording.memory if change.device == (named.index or 0)]
    if named.type != "npu" or not changes:
        raise ValueError(f"no memory of {named} was recorded")
    times = [change.time + recording.to_epoch for change in changes]
    if path.suffix == ".html":
        text = _page(recording, changes)
    elif path.name.endswith("raw.json.gz"):
        text = json.dumps(
            [
                (time, _CREATE if change.size > 0 else _DESTROY, change.size, _UNKNOWN_KIND)
                for time, change in zip(times, changes, strict=True)
            ]
        )
    else:
        sizes = [[0] * (1 + _UNKNOWN_KIND) + [change.allocated] for change in changes]
        text = json.dumps([[time // 1000 for time in times], sizes])
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
