"""Binding the calling thread, and those that it then starts, to CPU cores."""

import os
import re
import threading

from torch_npu._errors import ErrorCode, error_suffix

__all__ = ["reset_thread_affinity", "set_thread_affinity"]

_thread = threading.local()


def _binding_is_on() -> bool:
    mode = os.environ.get("CPU_AFFINITY_CONF", "").replace(" ", "")
    return re.search(r"(^|mode:)[12](,|$)", mode) is not None


def _is_range(bounds: object) -> bool:
    match bounds:
        case [int(first), int(last)]:
            return 0 <= first <= last
    return False


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Binds to [first, last], or to several such ranges, if CPU_AFFINITY_CONF has mode 1 or 2.

    With None the card picks the cores nearest to it. Here all are as near, so nothing changes.
    """
    if core_range is None:
        return
    ranges: list = [core_range] if _is_range(core_range) else core_range
    if not (isinstance(ranges, list | tuple) and ranges and all(map(_is_range, ranges))):
        raise ValueError(
            f"set_thread_affinity: expected [first, last] or a list of those, got {core_range!r}"
            + error_suffix(ErrorCode.PARAMETER)
        )
    if not _binding_is_on():
        return
    allowed = vars(_thread).setdefault("cores", os.sched_getaffinity(0))
    cores = {core for core in allowed if any(first <= core <= last for first, last in ranges)}
    if not cores:
        raise ValueError(
            f"set_thread_affinity: {core_range} holds none of the usable cores {sorted(allowed)}"
            + error_suffix(ErrorCode.VALUE)
        )
    os.sched_setaffinity(0, cores)


def reset_thread_affinity() -> None:
    """Undoes set_thread_affinity for the calling thread."""
    if cores := vars(_thread).pop("cores", None):
        os.sched_setaffinity(0, cores)
