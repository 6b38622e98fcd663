"""Marks and ranges for the profilers. A bad argument warns, and never raises."""

import contextlib
import functools
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import record_function

from torch_npu._compat import profiler_is_on
from torch_npu._errors import warn

__all__ = ["mstx"]

_ids = itertools.count(1)


class _Range(NamedTuple):
    message: str
    domain: str
    thread: int
    stream: tuple[int, int] | None  # the device's index and the stream's id
    start: int
    end: int


_open_ranges: dict[tuple[str, int], tuple[_Range, record_function | None]] = {}
_listeners: list[Callable[[_Range], None]] = []  # torch_npu.profiler, while it records with mstx


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ids: defaultdict[str, list[int]] = defaultdict(list)


_pushed = _Pushed()


def _is_name(kind: str, value: object) -> bool:
    if isinstance(value, str) and value:
        return True
    warn(f"mstx: the {kind} must be a non-empty string, got {value!r}")
    return False


def _is_stream(stream: object) -> bool:
    if stream is None or (isinstance(stream, torch.Stream) and stream.device.type == "npu"):
        return True
    warn(f"mstx: the stream must be an npu stream or None, got {stream!r}")
    return False


def _finish(begun: _Range, scope: record_function | None, end: int | None = None) -> None:
    for listener in _listeners:
        listener(begun._replace(end=end or time.monotonic_ns()))
    if scope is not None:
        scope.__exit__(None, None, None)


class mstx:
    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        if range_id := mstx.range_start(message, stream, domain):
            begun, scope = _open_ranges.pop((domain, range_id))
            _finish(begun, scope, end=begun.start)

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """Returns the id for range_end, or 0 for a bad argument."""
        if not (_is_name("message", message) and _is_stream(stream) and _is_name("domain", domain)):
            return 0
        range_id = next(_ids)
        on = None if stream is None else (stream.device_index, stream.stream_id)
        begun = _Range(message, domain, threading.get_native_id(), on, time.monotonic_ns(), 0)
        scope = record_function(message).__enter__() if profiler_is_on() else None
        _open_ranges[domain, range_id] = begun, scope
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not _is_name("domain", domain):
            return
        if isinstance(range_id, int) and (opened := _open_ranges.pop((domain, range_id), None)):
            _finish(*opened)
        else:
            warn(f"mstx: no range {range_id!r} is open in the domain {domain!r}")

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Returns the new range's depth on this thread, from 0, or -1 for a bad argument."""
        if not (range_id := mstx.range_start(message, stream, domain)):
            return -1
        _pushed.ids[domain].append(range_id)
        return len(_pushed.ids[domain]) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Returns the depth of the range that it ends, or -1 if there is none."""
        if not (_is_name("domain", domain) and _pushed.ids[domain]):
            return -1
        mstx.range_end(_pushed.ids[domain].pop(), domain)
        return len(_pushed.ids[domain])

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> "mstx.annotate":
        """A decorator that puts a range around each call."""
        return mstx.annotate(message, stream, domain)

    class annotate(contextlib.AbstractContextManager[None]):
        """A context manager, or a decorator whose message defaults to the function's name."""

        def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
            self._message, self._stream, self._domain = message, stream, domain
            self._range_ids: list[int] = []

        def __enter__(self) -> None:
            self._range_ids.append(mstx.range_start(self._message, self._stream, self._domain))

        def __exit__(self, *exception: object) -> None:
            if range_id := self._range_ids.pop():
                mstx.range_end(range_id, self._domain)

        def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def annotated(*args: Any, **kwargs: Any) -> Any:
                with mstx.annotate(self._message or function.__name__, self._stream, self._domain):
                    return function(*args, **kwargs)

            return annotated
